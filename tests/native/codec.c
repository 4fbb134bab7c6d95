// Drives kdtr.h's reader and writer. Records on stdin and stdout are a u64 size and that many
// bytes.
//
//   codec decode|read    for each record, the bundle encoded again, or "!" and the error
//   codec copy SRC DST   load and save
//   codec build          records of bundles made through the API, sound or not
//   codec narrow|widen   16-bit conversions of one record: as float16, then as bfloat16

#include <kdtr.h>

static void put(const void* bytes, uint64_t size) {
  fwrite(&size, sizeof size, 1, stdout);
  fwrite(bytes, 1, size, stdout);
}

// The record starts `skew` bytes into its allocation and ends with it, so an overrun shows.
static unsigned char* take(uint64_t* size, size_t skew) {
  if (fread(size, sizeof *size, 1, stdin) != 1) return NULL;
  unsigned char* block = malloc(*size + skew);
  if (fread(block + skew, 1, *size, stdin) != *size) abort();
  return block;
}

static void put_bundle(kdtr_bundle* bundle) {
  char refusal[KDTR_ERROR_SIZE + 1];
  size_t size = 0;
  void* bytes = kdtr_encode(bundle, &size);
  if (bytes) {
    put(bytes, size);
  } else {
    put(refusal, (uint64_t)sprintf(refusal, "!%s", bundle->error));
  }
  free(bytes);
  kdtr_free(bundle);
}

static bool read_stream(kdtr_bundle* bundle, const void* bytes, size_t size) {
  FILE* file = tmpfile();
  fwrite(bytes, 1, size, file);
  rewind(file);
  const bool ok = kdtr_read(bundle, file);
  fclose(file);
  return ok;
}

static void recode(bool (*parse)(kdtr_bundle*, const void*, size_t)) {
  unsigned char* block;
  uint64_t size;
  for (size_t skew = 1; (block = take(&size, skew)); skew = skew % 8 + 1) {
    kdtr_bundle bundle;
    const bool ok = parse(&bundle, block + skew, size);
    free(block);
    if (ok == (bundle.error[0] != 0) || (!ok && bundle.entries)) abort();
    put_bundle(&bundle);
  }
}

static int copy(const char* source, const char* destination) {
  kdtr_bundle bundle;
  kdtr_load(&bundle, source);
  const bool ok = kdtr_save(&bundle, destination);
  fputs(bundle.error, stderr);
  kdtr_free(&bundle);
  return ok ? 0 : 3;
}

static void build(void) {
  const int64_t shape[] = {2, 3, 1, 1, 1, 1, 1}, negative = -1, huge[] = {1LL << 62, 0};
  kdtr_bundle bundle;
  kdtr_init(&bundle);
  kdtr_add_text(&bundle, "z", "caf\xc3\xa9");
  int32_t* numbers = kdtr_add(&bundle, "numbers", KDTR_I32, 2, shape);
  *(double*)kdtr_add(&bundle, "a scalar", KDTR_F64, 0, NULL) = -0.5;
  *(unsigned char*)kdtr_add(&bundle, "flags", KDTR_BOOL, 1, shape) = 7;
  for (int i = 0; i < 6; ++i) numbers[i] = i;
  put_bundle(&bundle);

  kdtr_add_text(&bundle, "x", "");
  kdtr_add_text(&bundle, "x", "");
  put_bundle(&bundle);
  kdtr_add_text(&bundle, "12345678901234567890123456789012345678901234567890123456", "");
  put_bundle(&bundle);
  kdtr_add_text(&bundle, "x", "a\xff");
  put_bundle(&bundle);
  kdtr_add(&bundle, "x", KDTR_U8, 7, shape);
  put_bundle(&bundle);
  kdtr_add(&bundle, "x", KDTR_U8, 1, &negative);
  put_bundle(&bundle);
  kdtr_add(&bundle, "x", KDTR_U16, 2, huge);
  put_bundle(&bundle);
  for (int i = 0; i <= KDTR_MAX_ENTRIES; ++i) {
    char name[16];
    sprintf(name, "%d", i);
    kdtr_add_text(&bundle, name, "");
  }
  put_bundle(&bundle);
}

static void narrow(const float* values, size_t count, uint16_t (*convert)(float)) {
  uint16_t* bits = malloc(count * sizeof *bits);
  for (size_t i = 0; i < count; ++i) bits[i] = convert(values[i]);
  put(bits, count * sizeof *bits);
  free(bits);
}

static void widen(const uint16_t* bits, size_t count, float (*convert)(uint16_t)) {
  float* values = malloc(count * sizeof *values);
  for (size_t i = 0; i < count; ++i) values[i] = convert(bits[i]);
  put(values, count * sizeof *values);
  free(values);
}

static void convert(bool narrowing) {
  uint64_t size;
  void* block = take(&size, 0);
  if (narrowing) {
    narrow(block, size / 4, kdtr_f32_to_f16);
    narrow(block, size / 4, kdtr_f32_to_bf16);
  } else {
    widen(block, size / 2, kdtr_f16_to_f32);
    widen(block, size / 2, kdtr_bf16_to_f32);
  }
  free(block);
}

int main(int count, char** words) {
  if (count == 4) return copy(words[2], words[3]);
  if (!strcmp(words[1], "decode")) {
    recode(kdtr_decode);
  } else if (!strcmp(words[1], "read")) {
    recode(read_stream);
  } else if (!strcmp(words[1], "build")) {
    build();
  } else {
    convert(!strcmp(words[1], "narrow"));
  }
  return 0;
}
