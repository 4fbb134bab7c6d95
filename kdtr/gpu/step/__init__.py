"""`DecodeStep`, which plans the kernels of several ops together."""
