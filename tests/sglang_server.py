"""Starts the real SGLang on loopback, with kdtr's plug-in, and talks to it."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
import urllib.request
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from build_cache import ROOT, installed_apart

# SGLang's own requirements would bring gigabytes of GPU libraries. These are enough for text.
PACKAGES = (
    "aiohttp blake3 einops fastapi msgspec partial_json_parser pillow<13 prometheus-client psutil "
    "pybase64 pydantic python-multipart pyzmq requests setproctitle triton==3.6.0 uvicorn uvloop "
    "xxhash zstandard",
    "--no-deps sglang==1.0.1 apache-tvm-ffi==0.1.11 compressed-tensors==0.18.0 dill distro gguf "
    "httpcore httpx jiter jsonschema jsonschema-specifications loguru meteorjson<4 ninja "
    "openai==2.8.0 referencing rpds-py sentencepiece sniffio xgrammar==0.2.9",
)
VARIABLES = {
    "": "SGLANG_HOST_IP=127.0.0.1 HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo "
    "HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 TORCHDYNAMO_DISABLE=1 SGLANG_PYSPY_DUMP_BEFORE_CRASH=0 "
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH=0 SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE=1 "
    "SGLANG_SWA_EVICTION_INTERVAL=1",
    "cpu": "SGLANG_USE_CPU_ENGINE=1 TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=",
    "cuda": "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK=1 SGLANG_ENABLE_JIT_DEEPGEMM=0 NCCL_IB_DISABLE=1 "
    "SGLANG_IS_FLASHINFER_AVAILABLE=false SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND=python "
    "NCCL_RAS_ENABLE=0 USE_TRITON_W8A8_FP8_KERNEL=1",
}
FLAGS = {
    "cpu": {"dtype": "float32"},
    "cuda": {
        "dtype": "bfloat16",
        "sampling_backend": "pytorch",
        "disable_custom_all_reduce": True,
        "disable_flashinfer_autotune": True,
        "cuda_graph_max_bs_prefill": 256,  # experts would need sglang-kernel for more
        "mem_fraction_static": 0.9,
        "sleep_on_idle": True,
    },
}
MODELS = {"deepseek_v2", "dflash", "gpt_oss", "kimi_k25", "llama", "qwen3", "qwen3_5"}
MODELS |= {"gemma2", "gemma3_mm", "gemma4_causal", "qwen3_5_text", "qwen3_next"}
NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def environment(folder, device, ranks=1, faults=None, traced=False):
    """The checkout's entry point is declared in `folder`, so kdtr need not be installed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    plugins = dict(project["entry-points"]["sglang.srt.plugins"])
    if faults is not None:
        plugins["faults"] = "planted_faults:register"
        (folder / "faults").write_text(faults)
    (declared := folder / "plugins-0.dist-info").mkdir(exist_ok=True)
    (declared / "METADATA").write_text("Name: plugins\nVersion: 0\n")
    lines = (f"{name} = {value}\n" for name, value in plugins.items())
    (declared / "entry_points.txt").write_text("".join(["[sglang.srt.plugins]\n", *lines]))
    packages = [] if find_spec("sglang") else [installed_apart(*each.split()) for each in PACKAGES]
    path = [
        ROOT / "tests" / "serving" / "site",
        folder,
        ROOT,
        *packages,
        os.getenv("PYTHONPATH", ""),
    ]
    own = dict(each.split("=") for each in f"{VARIABLES['']} {VARIABLES[device]}".split())
    home = packages[1] / "sglang" if packages else Path(find_spec("sglang").origin).parent
    unused = {path.stem for path in (home / "srt" / "models").glob("*.py")} - MODELS
    own["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(unused)  # which halves a server's start
    cores = sorted(os.sched_getaffinity(0))
    return (
        os.environ
        | own
        | {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "KDTR_TRACE": str(folder / "trace.jsonl") * traced,
            "KDTR_TEST_FAULTS": str(folder / "faults"),
            "SGLANG_CPU_OMP_THREADS_BIND": "|".join(
                str(cores[i % len(cores)]) for i in range(ranks)
            )
            if ranks > 1
            else "all",
            # torch's default store would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (folder / "store").as_uri(),
        }
    )


class Server:
    def __init__(self, folder, port, device):
        self.folder, self.url, self.device = folder, f"http://127.0.0.1:{port}", device
        self.rounding = {"cpu": 1e-3, "cuda": 0.15}[device]  # of a logit, in float32 and bfloat16

    def open(self, path, body=None, timeout=600):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        return NO_PROXY.open(request, timeout=timeout)

    def generate(self, input_ids, *sampling, **more):
        """One request for each dict of sampling parameters, all at once. Greedy by default."""
        settings = [{"temperature": 0} | each for each in sampling]
        prompts = [input_ids] * len(settings) if isinstance(input_ids[0], int) else input_ids
        with self.open(
            "/generate", {"input_ids": prompts, "sampling_params": settings} | more
        ) as r:
            return json.load(r)

    def stream(self, input_ids, sampling, timeout=600, **more):
        body = {"input_ids": input_ids, "sampling_params": {"temperature": 0} | sampling} | more
        with self.open("/generate", body | {"stream": True}, timeout) as reply:
            yield from (json.loads(line[5:]) for line in reply if line.startswith(b"data: {"))

    def plant(self, faults):
        self.open("/flush_cache?timeout=30", {}).close()
        (self.folder / "faults").write_text(faults)

    def is_up(self):
        with suppress(OSError), self.open("/model_info"):
            return True

    @property
    def log(self):
        return (self.folder / "log").read_text()


@contextmanager
def serving(folder, device, model, drafter, faults=None, traced=False, **flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Server(folder, port := probe.getsockname()[1], device)
    flags = (
        FLAGS[device]
        | {
            "model_path": model,
            "speculative_algorithm": "DDTREE",
            "speculative_draft_model_path": drafter,
            "device": device,
            "host": "127.0.0.1",
            "port": port,
            "max_total_tokens": 8192,
            "skip_server_warmup": True,
        }
        | flags
    )
    words = [f"--{n.replace('_', '-')}" + f"={v}" * (v is not True) for n, v in flags.items() if v]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "sglang.launch_server", *words],
            env=environment(folder, device, flags.get("tp_size", 1), faults, traced),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 600
        while not server.is_up():
            if process.poll() is not None or time.monotonic() > deadline:
                raise ChildProcessError(server.log[-6000:])
            time.sleep(0.2)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def shortfalls(model, prompt, output, sampling=None):
    """How far each token's logit is below the best, under SGLang's penalties and bias."""
    import torch

    sampling = sampling or {}
    with torch.no_grad():
        logits = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
    chosen = torch.nn.functional.one_hot(torch.tensor(output), logits.shape[1])
    counts, factor = chosen.cumsum(0) - chosen, sampling.get("repetition_penalty", 1)
    logits -= counts * sampling.get("frequency_penalty", 0)
    logits -= (counts > 0) * sampling.get("presence_penalty", 0)
    logits = logits.where(counts == 0, torch.minimum(logits * factor, logits / factor))
    for token, bias in sampling.get("logit_bias", {}).items():
        logits[:, int(token)] += bias
    return (logits.amax(1) - logits[chosen > 0]).numpy()


def downloaded(name):
    """The folder of a model of the hub, since the server runs offline."""
    from huggingface_hub import snapshot_download

    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"])


if __name__ == "__main__":
    model, drafter = sys.argv[1:]
    if not Path(model).exists():
        model = downloaded(model)
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder), "cpu", model, drafter) as server,
    ):
        print(f"Serving at {server.url} until Ctrl-C", flush=True)
        signal.pause()
