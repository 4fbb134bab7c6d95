// kdtr.h: read, check and write KDTR bundles, and serve ops to `kdtr check --exec`.
//
// C99 or C++11 and later. There is nothing to link or define and no global state, so any number of
// files may include it. `kdtr include-dir` prints its folder, and docs/protocol.md has examples.
// Names that end in an underscore are private.
#ifndef KDTR_H_
#define KDTR_H_

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(_WIN32)
#include <fcntl.h>
#include <io.h>
#elif defined(__unix__) || defined(__APPLE__)
#define KDTR_POSIX_
#include <fcntl.h>
#include <unistd.h>
#if !defined(__cplusplus) && !defined(_POSIX_C_SOURCE)
extern FILE* fdopen(int, const char*);  // -std=c99 hides it
#endif
#endif

#if defined(__cplusplus) && (defined(__cpp_exceptions) || defined(_CPPUNWIND))
#define KDTR_EXCEPTIONS_
#include <stdexcept>
#endif

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "kdtr.h hands out arrays as they are stored, so it needs a little-endian machine"
#endif

#if defined(__GNUC__)
#define KDTR_PRINTF_(at) __attribute__((format(printf, at, at + 1)))
#else
#define KDTR_PRINTF_(at)
#endif

// ---- Types --------------------------------------------------------------------------------------

enum {
  KDTR_VERSION = 1,
  KDTR_PROTOCOL = 1,
  KDTR_MAX_ENTRIES = 4096,
  KDTR_MAX_NAME = 55,
  KDTR_MAX_RANK = 6,
  KDTR_MAX_AXES = 32,  // named axes in one call
  KDTR_ERROR_SIZE = 512
};

typedef enum {
  KDTR_BOOL = 1,
  KDTR_U8,
  KDTR_I8,
  KDTR_U16,
  KDTR_I16,
  KDTR_U32,
  KDTR_I32,
  KDTR_U64,
  KDTR_I64,
  KDTR_F16,
  KDTR_BF16,
  KDTR_F32,
  KDTR_F64,
  KDTR_F8_E4M3FN,
  KDTR_F8_E5M2,
  KDTR_TEXT
} kdtr_type;

typedef struct {
  char name[KDTR_MAX_NAME + 1];
  kdtr_type type;
  int rank;
  int64_t shape[KDTR_MAX_RANK];  // 0 past the rank
  size_t count;                  // of elements
  size_t size;                   // in bytes
  void* data;  // row-major, aligned for its type and never NULL; a NUL follows, which ends text
} kdtr_array;

// A bundle owns its entries, which stay where they are until kdtr_free.
//
// A function that fails returns false or NULL and leaves the cause in `error`. The first cause
// stays, and until it is cleared the bundle takes no entries and is not written. So it is enough to
// look once, after several steps.
typedef struct {
  kdtr_array** entries;  // ascending by name
  size_t count;
  char error[KDTR_ERROR_SIZE];  // empty if all is well
} kdtr_bundle;

typedef struct {
  char name[KDTR_MAX_NAME + 1];
  int64_t size;
} kdtr_axis_;

// One request to an op. Its first failure stays, and is sent in place of the outputs.
typedef struct {
  kdtr_bundle request, reply;
  kdtr_axis_ axes_[KDTR_MAX_AXES];
  int axis_count_;
  const char* failure_;  // the entry that reports a failure, if that is not "error"
} kdtr_call;

typedef struct {
  const char* name;
  const char* optional;  // the optional arguments that it takes, separated by spaces
  void (*run)(kdtr_call*);
} kdtr_op;

// The bytes in one element, or 0 for a number that is no type.
static inline size_t kdtr_type_size(uint32_t type) {
  static const unsigned char sizes[] = {0, 1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 1, 1, 1};
  return type < sizeof sizes ? sizes[type] : 0;
}

static inline const char* kdtr_type_name(uint32_t type) {
  static const char* const names[] = {
      "unknown", "bool",    "uint8",         "int8",        "uint16",  "int16",
      "uint32",  "int32",   "uint64",        "int64",       "float16", "bfloat16",
      "float32", "float64", "float8_e4m3fn", "float8_e5m2", "text"};
  return names[kdtr_type_size(type) ? type : 0];
}

// ---- 16-bit reals: narrowing rounds to nearest, ties to even, and NaN stays NaN -----------------

static inline uint32_t kdtr_bits_(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static inline float kdtr_float_(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline uint32_t kdtr_round_off_(uint32_t bits, uint32_t dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static inline float kdtr_bf16_to_f32(uint16_t bits) { return kdtr_float_((uint32_t)bits << 16); }

static inline uint16_t kdtr_f32_to_bf16(float value) {
  const uint32_t bits = kdtr_bits_(value);
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return (uint16_t)(is_nan ? bits >> 16 | 0x40 : kdtr_round_off_(bits, 16));
}

static inline float kdtr_f16_to_f32(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000u) << 16, rest = bits & 0x7fffu;
  if (rest < 0x400) return kdtr_float_(sign | kdtr_bits_((float)rest / 16777216.0f));
  if (rest >= 0x7c00) return kdtr_float_(sign | 0x7f800000 | rest << 13);
  return kdtr_float_(sign | ((rest << 13) + (112u << 23)));  // the biases differ by 112
}

static inline uint16_t kdtr_f32_to_f16(float value) {
  const uint32_t sign = kdtr_bits_(value) >> 16 & 0x8000, rest = kdtr_bits_(value) & 0x7fffffff;
  const uint32_t exponent = rest >> 23;
  if (rest > 0x7f800000) return (uint16_t)(sign | 0x7e00);
  if (exponent > 142) return (uint16_t)(sign | 0x7c00);  // 2^16 and up
  if (exponent > 112) return (uint16_t)(sign | kdtr_round_off_(rest - (112u << 23), 13));
  if (exponent < 102) return (uint16_t)sign;  // under half of the smallest subnormal
  return (uint16_t)(sign | kdtr_round_off_((rest & 0x7fffff) | 0x800000, 126 - exponent));
}

// ---- Bundles in memory --------------------------------------------------------------------------

static inline void kdtr_init(kdtr_bundle* bundle) { memset(bundle, 0, sizeof *bundle); }

static inline void kdtr_drop_entries_(kdtr_bundle* bundle) {
  while (bundle->count) {
    kdtr_array* entry = bundle->entries[--bundle->count];
    free(entry->data);
    free(entry);
  }
  free(bundle->entries);
  bundle->entries = NULL;
}

// Leaves the bundle empty, without an error and ready for use.
static inline void kdtr_free(kdtr_bundle* bundle) {
  kdtr_drop_entries_(bundle);
  kdtr_init(bundle);
}

// How many bytes at the start of `text` are whole UTF-8 characters.
static inline size_t kdtr_utf8_prefix_(const void* text, size_t size) {
  static const uint32_t lowest[] = {0, 0x80, 0x800, 0x10000};
  const unsigned char* bytes = (const unsigned char*)text;
  size_t at = 0;
  while (at < size) {
    const uint32_t lead = bytes[at];
    const size_t more = lead < 0x80 ? 0 : lead < 0xe0 ? 1 : lead < 0xf0 ? 2 : 3;
    uint32_t code = more ? lead & 0x3fu >> more : lead;
    if ((lead & 0xc0) == 0x80 || lead >= 0xf8 || more >= size - at) return at;
    for (size_t i = 1; i <= more; ++i) {
      if ((bytes[at + i] & 0xc0) != 0x80) return at;
      code = code << 6 | (bytes[at + i] & 0x3fu);
    }
    if (code < lowest[more] || code > 0x10ffff || (code >= 0xd800 && code < 0xe000)) return at;
    at += more + 1;
  }
  return at;
}

static inline void kdtr_set_error_(kdtr_bundle* bundle, const char* format, va_list arguments) {
  char* text = bundle->error;
  if (text[0]) return;
  if (vsnprintf(text, KDTR_ERROR_SIZE, format, arguments) <= 0) {
    snprintf(text, KDTR_ERROR_SIZE, "failed without a message");
  }
  // A message may be sent as text, even one that was cut in the middle of a character.
  const size_t size = strlen(text);
  for (size_t at = 0; (at += kdtr_utf8_prefix_(text + at, size - at)) < size;) text[at] = '?';
}

KDTR_PRINTF_(2) static inline bool kdtr_error_(kdtr_bundle* bundle, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  kdtr_set_error_(bundle, format, arguments);
  va_end(arguments);
  return false;
}

KDTR_PRINTF_(3)
static inline bool kdtr_defect_(kdtr_bundle* bundle, const char* name, const char* format, ...) {
  char cause[KDTR_ERROR_SIZE];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(cause, sizeof cause, format, arguments);
  va_end(arguments);
  return kdtr_error_(bundle, "entry '%s': %s", name, cause);
}

// Where `name` is, or would go.
static inline size_t kdtr_place_(const kdtr_bundle* bundle, const char* name) {
  size_t low = 0, high = bundle->count;
  while (low < high) {
    const size_t middle = (low + high) / 2;
    if (strcmp(bundle->entries[middle]->name, name) < 0) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The entry of that name, or NULL, which is no error.
static inline const kdtr_array* kdtr_find(const kdtr_bundle* bundle, const char* name) {
  const size_t at = kdtr_place_(bundle, name);
  return at < bundle->count && !strcmp(bundle->entries[at]->name, name) ? bundle->entries[at]
                                                                        : NULL;
}

static inline bool kdtr_expect_(kdtr_bundle* blamed, const kdtr_array* entry, const char* name,
                                kdtr_type type, int rank) {
  if (!entry) return kdtr_error_(blamed, "%s is missing", name);
  if (entry->type != type) {
    return kdtr_error_(blamed, "%s holds %s, but should hold %s", name, kdtr_type_name(entry->type),
                       kdtr_type_name(type));
  }
  return entry->rank == rank ||
         kdtr_error_(blamed, "%s has rank %d, but should have rank %d", name, entry->rank, rank);
}

// The entry of that name, which must be there with this type and rank.
static inline const kdtr_array* kdtr_get(kdtr_bundle* bundle, const char* name, kdtr_type type,
                                         int rank) {
  const kdtr_array* entry = kdtr_find(bundle, name);
  return kdtr_expect_(bundle, entry, name, type, rank) ? entry : NULL;
}

static inline const char* kdtr_get_text(kdtr_bundle* bundle, const char* name) {
  const kdtr_array* entry = kdtr_get(bundle, name, KDTR_TEXT, 1);
  return entry ? (const char*)entry->data : NULL;
}

static inline bool kdtr_is_name_(const char* name) {
  size_t length = 0;
  while (length <= KDTR_MAX_NAME && name[length] >= ' ' && name[length] <= '~') ++length;
  return length >= 1 && length <= KDTR_MAX_NAME && !name[length];
}

// Checks an entry's type, rank and shape, and works out its size in bytes.
static inline bool kdtr_measure_(kdtr_bundle* bundle, const char* name, uint32_t type, int64_t rank,
                                 const int64_t* shape, uint64_t* size) {
  uint64_t span = kdtr_type_size(type);
  bool empty = false;
  if (!span) return kdtr_defect_(bundle, name, "unknown type %" PRIu32, type);
  if (rank < 0 || rank > KDTR_MAX_RANK) {
    return kdtr_defect_(bundle, name, "rank %" PRId64 " is not from 0 to %d", rank, KDTR_MAX_RANK);
  }
  if (type == KDTR_TEXT && rank != 1) {
    return kdtr_defect_(bundle, name, "text has rank %d, but should have rank 1", (int)rank);
  }
  for (int axis = 0; axis < rank; ++axis) {
    // Even an empty array's strides must not overflow.
    if (shape[axis] < 0 || (uint64_t)shape[axis] > (uint64_t)PTRDIFF_MAX / span) {
      return kdtr_defect_(bundle, name, "extent %" PRId64 " is negative or too large to index",
                          shape[axis]);
    }
    span *= shape[axis] ? (uint64_t)shape[axis] : 1;
    empty = empty || !shape[axis];
  }
  *size = empty ? 0 : span;
  return true;
}

static inline bool kdtr_has_room_(kdtr_bundle* bundle, const char* name) {
  if (bundle->error[0]) return false;
  if (!kdtr_is_name_(name)) {
    return kdtr_defect_(bundle, name, "a name is 1 to 55 printable ASCII characters");
  }
  if (kdtr_find(bundle, name)) return kdtr_defect_(bundle, name, "it is there already");
  return bundle->count < KDTR_MAX_ENTRIES ||
         kdtr_defect_(bundle, name, "over the limit of %d entries", KDTR_MAX_ENTRIES);
}

// Adds an array of zeros, and returns its elements for you to fill. A scalar needs no shape.
static inline void* kdtr_add(kdtr_bundle* bundle, const char* name, kdtr_type type, int rank,
                             const int64_t* shape) {
  uint64_t size = 0;
  if (!kdtr_has_room_(bundle, name) || !kdtr_measure_(bundle, name, type, rank, shape, &size)) {
    return NULL;
  }
  kdtr_array** entries =
      (kdtr_array**)realloc(bundle->entries, (bundle->count + 1) * sizeof *entries);
  if (entries) bundle->entries = entries;
  kdtr_array* entry = entries ? (kdtr_array*)calloc(1, sizeof *entry) : NULL;
  void* data = entry && size < PTRDIFF_MAX ? calloc((size_t)size + 1, 1) : NULL;
  if (!data) {
    free(entry);
    kdtr_defect_(bundle, name, "out of memory for %" PRIu64 " bytes", size);
    return NULL;
  }
  memcpy(entry->name, name, strlen(name));
  entry->type = type;
  entry->rank = rank;
  for (int axis = 0; axis < rank; ++axis) entry->shape[axis] = shape[axis];
  entry->size = (size_t)size;
  entry->count = entry->size / kdtr_type_size(type);
  entry->data = data;

  const size_t at = kdtr_place_(bundle, name);
  memmove(entries + at + 1, entries + at, (bundle->count++ - at) * sizeof *entries);
  entries[at] = entry;
  return data;
}

static inline bool kdtr_add_text(kdtr_bundle* bundle, const char* name, const char* text) {
  const int64_t size = (int64_t)strlen(text);
  void* data = kdtr_add(bundle, name, KDTR_TEXT, 1, &size);
  if (data) memcpy(data, text, (size_t)size);
  return data != NULL;
}

// ---- The container: docs/files.md has the layout ------------------------------------------------

#define KDTR_MAGIC_ "\x89KDTR\r\n\x1a"

enum {
  KDTR_ALIGNMENT_ = 64,
  // The header's fields.
  KDTR_AT_VERSION_ = 8,
  KDTR_AT_CRC_ = 12,
  KDTR_AT_TOTAL_ = 16,
  KDTR_AT_COUNT_ = 24,
  KDTR_AT_RESERVED_ = 28,
  KDTR_HEADER_SIZE_ = 64,
  // A table row's fields.
  KDTR_AT_TYPE_ = 56,
  KDTR_AT_RANK_ = 60,
  KDTR_AT_SHAPE_ = 64,
  KDTR_AT_OFFSET_ = 112,
  KDTR_AT_SIZE_ = 120,
  KDTR_ROW_SIZE_ = 128
};

static inline uint32_t kdtr_u32_(const unsigned char* at) {
  uint32_t value;
  memcpy(&value, at, sizeof value);
  return value;
}

static inline uint64_t kdtr_u64_(const unsigned char* at) {
  return kdtr_u32_(at) | (uint64_t)kdtr_u32_(at + 4) << 32;
}

static inline void kdtr_put_u32_(unsigned char* at, uint32_t value) { memcpy(at, &value, 4); }
static inline void kdtr_put_u64_(unsigned char* at, uint64_t value) { memcpy(at, &value, 8); }

static inline size_t kdtr_row_start_(size_t index) {
  return KDTR_HEADER_SIZE_ + index * KDTR_ROW_SIZE_;
}

static inline size_t kdtr_padded_(size_t size) {
  return (size + KDTR_ALIGNMENT_ - 1) / KDTR_ALIGNMENT_ * KDTR_ALIGNMENT_;
}

static inline bool kdtr_all_at_most_(const unsigned char* bytes, size_t size, unsigned limit) {
  while (size && bytes[size - 1] <= limit) --size;
  return !size;
}

static inline uint32_t kdtr_crc_(const unsigned char* bundle, size_t total) {
  uint32_t table[256], crc = 0xffffffff;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t value = byte;
    for (int bit = 0; bit < 8; ++bit) value = value >> 1 ^ (value & 1 ? 0xedb88320 : 0);
    table[byte] = value;
  }
  for (size_t at = KDTR_AT_TOTAL_; at < total; ++at) {
    crc = table[(crc ^ bundle[at]) & 0xff] ^ crc >> 8;
  }
  return ~crc;
}

static inline bool kdtr_check_text_(kdtr_bundle* bundle, const char* name, const void* text,
                                    size_t size) {
  const size_t valid = kdtr_utf8_prefix_(text, size);
  return valid == size ||
         kdtr_defect_(bundle, name, "invalid UTF-8 at byte %" PRIu64, (uint64_t)valid);
}

static inline bool kdtr_check_header_(kdtr_bundle* bundle, const unsigned char* bytes,
                                      size_t size) {
  if (size && memcmp(bytes, KDTR_MAGIC_, size < 8 ? size : 8)) {
    return kdtr_error_(bundle, "not a KDTR bundle: bad magic");
  }
  if (size < KDTR_HEADER_SIZE_) {
    return kdtr_error_(bundle, "truncated: %d bytes, but a header takes 64", (int)size);
  }
  const uint32_t version = kdtr_u32_(bytes + KDTR_AT_VERSION_);
  const uint32_t count = kdtr_u32_(bytes + KDTR_AT_COUNT_);
  const uint64_t total = kdtr_u64_(bytes + KDTR_AT_TOTAL_);
  if (version != KDTR_VERSION) {
    return kdtr_error_(bundle, "container version %" PRIu32 ", but this kdtr.h reads version %d",
                       version, KDTR_VERSION);
  }
  if (!kdtr_all_at_most_(bytes + KDTR_AT_RESERVED_, KDTR_HEADER_SIZE_ - KDTR_AT_RESERVED_, 0)) {
    return kdtr_error_(bundle, "the header's reserved bytes are not zero");
  }
  if (count > KDTR_MAX_ENTRIES) {
    return kdtr_error_(bundle, "entry count %" PRIu32 " is over the limit of %d", count,
                       KDTR_MAX_ENTRIES);
  }
  if (total < kdtr_row_start_(count)) {
    return kdtr_error_(bundle, "total size %" PRIu64 " is too small for a header and %d entries",
                       total, (int)count);
  }
  return total % KDTR_ALIGNMENT_ == 0 ||
         kdtr_error_(bundle, "total size %" PRIu64 " is not a multiple of 64", total);
}

static inline bool kdtr_check_frame_(kdtr_bundle* bundle, const unsigned char* bytes, size_t size) {
  if (!kdtr_check_header_(bundle, bytes, size)) return false;
  const uint64_t total = kdtr_u64_(bytes + KDTR_AT_TOTAL_);
  if (size != total) {
    return kdtr_error_(bundle, "%s: the header gives %" PRIu64 " bytes, but there are %" PRIu64,
                       size < total ? "truncated" : "bytes after the end", total, (uint64_t)size);
  }
  const uint32_t crc = kdtr_crc_(bytes, size), stored = kdtr_u32_(bytes + KDTR_AT_CRC_);
  return crc == stored ||
         kdtr_error_(bundle, "damaged: the CRC is %08" PRIx32 ", but the header gives %08" PRIx32,
                     crc, stored);
}

static inline bool kdtr_check_name_(kdtr_bundle* bundle, const unsigned char* row) {
  const char* name = (const char*)row;
  if (!kdtr_is_name_(name) ||
      !kdtr_all_at_most_(row + strlen(name), KDTR_AT_TYPE_ - strlen(name), 0)) {
    return kdtr_error_(bundle, "entry %d: a name is 1 to 55 printable ASCII characters, then NULs",
                       (int)bundle->count);
  }
  const char* last = bundle->count ? bundle->entries[bundle->count - 1]->name : "";
  return strcmp(name, last) > 0 ||
         kdtr_defect_(bundle, name, "names must be strictly ascending, after '%s'", last);
}

static inline bool kdtr_check_data_(kdtr_bundle* bundle, const char* name, uint32_t type,
                                    const unsigned char* data, size_t size) {
  if (!kdtr_all_at_most_(data + size, kdtr_padded_(size) - size, 0)) {
    return kdtr_defect_(bundle, name, "the padding after its data is not zero");
  }
  if (type == KDTR_BOOL && !kdtr_all_at_most_(data, size, 1)) {
    return kdtr_defect_(bundle, name, "a bool is neither 0 nor 1");
  }
  return type != KDTR_TEXT || kdtr_check_text_(bundle, name, data, size);
}

// Takes the table's next row, whose data must start at `*end`, and moves `*end` past that data.
static inline bool kdtr_decode_entry_(kdtr_bundle* bundle, const unsigned char* bytes, size_t total,
                                      size_t* end) {
  const unsigned char* row = bytes + kdtr_row_start_(bundle->count);
  const char* name = (const char*)row;
  const uint32_t type = kdtr_u32_(row + KDTR_AT_TYPE_), rank = kdtr_u32_(row + KDTR_AT_RANK_);
  const uint64_t offset = kdtr_u64_(row + KDTR_AT_OFFSET_), size = kdtr_u64_(row + KDTR_AT_SIZE_);
  int64_t shape[KDTR_MAX_RANK];
  uint64_t needed = 0;
  memcpy(shape, row + KDTR_AT_SHAPE_, sizeof shape);
  if (!kdtr_check_name_(bundle, row) || !kdtr_measure_(bundle, name, type, rank, shape, &needed)) {
    return false;
  }
  for (uint32_t axis = rank; axis < KDTR_MAX_RANK; ++axis) {
    if (shape[axis]) return kdtr_defect_(bundle, name, "unused shape fields are not zero");
  }
  if (size != needed) {
    return kdtr_defect_(bundle, name, "size %" PRIu64 ", but its shape takes %" PRIu64 " bytes",
                        size, needed);
  }
  if (offset != *end) {
    return kdtr_defect_(bundle, name, "offset %" PRIu64 ", but should be %" PRIu64, offset,
                        (uint64_t)*end);
  }
  // What is left is a multiple of the alignment, so the padding fits if the data does.
  if (size > total - *end) {
    return kdtr_defect_(bundle, name, "its %" PRIu64 " bytes run past the end of the bundle", size);
  }
  if (!kdtr_check_data_(bundle, name, type, bytes + *end, (size_t)size)) return false;
  void* data = kdtr_add(bundle, name, (kdtr_type)type, (int)rank, shape);
  if (data) memcpy(data, bytes + *end, (size_t)size);
  *end += kdtr_padded_((size_t)size);
  return data != NULL;
}

// Checks one whole bundle, at any alignment, and copies its entries.
//
// This, kdtr_read and kdtr_load start `bundle` afresh, so it needs no kdtr_init, and one that was
// in use needs kdtr_free first. On failure it holds the error and nothing to free.
static inline bool kdtr_decode(kdtr_bundle* bundle, const void* buffer, size_t size) {
  const unsigned char* bytes = (const unsigned char*)buffer;
  kdtr_init(bundle);
  if (!kdtr_check_frame_(bundle, bytes, size)) return false;
  const size_t count = kdtr_u32_(bytes + KDTR_AT_COUNT_);
  size_t end = kdtr_row_start_(count);
  bool ok = true;
  while (ok && bundle->count < count) ok = kdtr_decode_entry_(bundle, bytes, size, &end);
  if (ok && end != size) {
    ok = kdtr_error_(bundle, "%" PRIu64 " bytes at the end belong to no entry",
                     (uint64_t)(size - end));
  }
  if (!ok) kdtr_drop_entries_(bundle);
  return ok;
}

static inline void kdtr_encode_entry_(const kdtr_array* entry, unsigned char* row,
                                      unsigned char* bytes, size_t offset) {
  memcpy(row, entry->name, sizeof entry->name);
  kdtr_put_u32_(row + KDTR_AT_TYPE_, entry->type);
  kdtr_put_u32_(row + KDTR_AT_RANK_, (uint32_t)entry->rank);
  memcpy(row + KDTR_AT_SHAPE_, entry->shape, sizeof entry->shape);
  kdtr_put_u64_(row + KDTR_AT_OFFSET_, offset);
  kdtr_put_u64_(row + KDTR_AT_SIZE_, entry->size);
  memcpy(bytes + offset, entry->data, entry->size);
  if (entry->type != KDTR_BOOL) return;
  for (size_t at = offset; at < offset + entry->size; ++at) bytes[at] = bytes[at] != 0;
}

// The bundle's bytes, for you to free(), and their number in `*size`.
static inline void* kdtr_encode(kdtr_bundle* bundle, size_t* size) {
  size_t offset = kdtr_row_start_(bundle->count), total = offset;
  for (size_t i = 0; i < bundle->count; ++i) {
    const kdtr_array* entry = bundle->entries[i];
    if (entry->type == KDTR_TEXT) kdtr_check_text_(bundle, entry->name, entry->data, entry->size);
    total += kdtr_padded_(entry->size);
  }
  unsigned char* bytes = bundle->error[0] ? NULL : (unsigned char*)calloc(total, 1);
  if (!bytes) {
    kdtr_error_(bundle, "out of memory for %" PRIu64 " bytes", (uint64_t)total);
    return NULL;
  }
  for (size_t i = 0; i < bundle->count; ++i) {
    kdtr_encode_entry_(bundle->entries[i], bytes + kdtr_row_start_(i), bytes, offset);
    offset += kdtr_padded_(bundle->entries[i]->size);
  }
  memcpy(bytes, KDTR_MAGIC_, 8);
  kdtr_put_u32_(bytes + KDTR_AT_VERSION_, KDTR_VERSION);
  kdtr_put_u64_(bytes + KDTR_AT_TOTAL_, total);
  kdtr_put_u32_(bytes + KDTR_AT_COUNT_, (uint32_t)bundle->count);
  kdtr_put_u32_(bytes + KDTR_AT_CRC_, kdtr_crc_(bytes, total));
  *size = total;
  return bytes;
}

// ---- Files and pipes ----------------------------------------------------------------------------

// Reads the next bundle from a binary stream, and nothing after it.
static inline bool kdtr_read(kdtr_bundle* bundle, FILE* file) {
  unsigned char* bytes = NULL;
  uint64_t total = KDTR_HEADER_SIZE_;
  size_t size = 0, room = 0;
  kdtr_init(bundle);
  // The header's total is only a claim, so the buffer grows no faster than bytes arrive.
  while (size == room && size < total && !bundle->error[0]) {
    const size_t step = size ? size : (size_t)KDTR_HEADER_SIZE_;
    room += total - size < step ? (size_t)(total - size) : step;
    unsigned char* larger = room > size ? (unsigned char*)realloc(bytes, room) : NULL;
    if (!larger) {
      kdtr_error_(bundle, "out of memory for %" PRIu64 " bytes", total);
      break;
    }
    bytes = larger;
    size += fread(bytes + size, 1, room - size, file);
    if (ferror(file)) kdtr_error_(bundle, "cannot read: %s", strerror(errno));
    if (kdtr_check_header_(bundle, bytes, size)) total = kdtr_u64_(bytes + KDTR_AT_TOTAL_);
  }
  const bool ok = !bundle->error[0] && kdtr_decode(bundle, bytes, size);
  free(bytes);
  return ok;
}

static inline bool kdtr_blame_file_(kdtr_bundle* bundle, const char* path) {
  char cause[KDTR_ERROR_SIZE];
  memcpy(cause, bundle->error, sizeof cause);
  bundle->error[0] = '\0';
  return kdtr_error_(bundle, "%.300s: %s", path, cause);
}

static inline bool kdtr_load(kdtr_bundle* bundle, const char* path) {
  kdtr_init(bundle);
  FILE* file = fopen(path, "rb");
  if (!file) {
    kdtr_error_(bundle, "%s", strerror(errno));
    return kdtr_blame_file_(bundle, path);
  }
  if (kdtr_read(bundle, file) && getc(file) != EOF) {
    kdtr_drop_entries_(bundle);
    kdtr_error_(bundle, "bytes after the end that the header gives");
  }
  fclose(file);
  return !bundle->error[0] || kdtr_blame_file_(bundle, path);
}

// Writes the bundle to a binary stream, and flushes that.
static inline bool kdtr_write(kdtr_bundle* bundle, FILE* file) {
  size_t size = 0;
  void* bytes = kdtr_encode(bundle, &size);
  if (bytes && (fwrite(bytes, 1, size, file) != size || fflush(file))) {
    kdtr_error_(bundle, "cannot write: %s", strerror(errno));
  }
  free(bytes);
  return !bundle->error[0];
}

// Overwrites `path` in place, but only once the bundle has proved sound.
static inline bool kdtr_save(kdtr_bundle* bundle, const char* path) {
  size_t size = 0;
  void* bytes = kdtr_encode(bundle, &size);
  if (!bytes) return false;
  FILE* file = fopen(path, "wb");
  bool ok = file && fwrite(bytes, 1, size, file) == size;
  if (file && fclose(file)) ok = false;
  if (!ok) kdtr_error_(bundle, "cannot write: %s", strerror(errno));
  free(bytes);
  return ok || kdtr_blame_file_(bundle, path);
}

// ---- Inside an op -------------------------------------------------------------------------------
//
// Shapes are written as named axes, such as "B D K", and "" is a scalar. The first input to use an
// axis gives it its size, and every later use must agree.

static inline bool kdtr_failed(const kdtr_call* call) { return call->reply.error[0] != '\0'; }

// Answers with this message, and the case is graded `error`.
KDTR_PRINTF_(2) static inline void kdtr_fail(kdtr_call* call, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  kdtr_set_error_(&call->reply, format, arguments);
  va_end(arguments);
}

// Reports that the op wrote where it must not, and the case is graded `wrong`.
static inline void kdtr_fault(kdtr_call* call, const char* message) {
  if (!kdtr_failed(call)) call->failure_ = "fault";
  kdtr_fail(call, "%s", message);
}

// Declines a case that is beyond the port, which is then `skipped`.
static inline void kdtr_unsupported(kdtr_call* call, const char* reason) {
  if (!kdtr_failed(call)) call->failure_ = "unsupported";
  kdtr_fail(call, "%s", reason);
}

static inline const kdtr_axis_* kdtr_find_axis_(const kdtr_call* call, const char* name) {
  for (int i = 0; i < call->axis_count_; ++i) {
    if (!strcmp(call->axes_[i].name, name)) return &call->axes_[i];
  }
  return NULL;
}

static inline void kdtr_bind_(kdtr_call* call, const char* source, const char* name, int64_t size) {
  const kdtr_axis_* known = kdtr_find_axis_(call, name);
  if (known) {
    if (known->size == size) return;
    kdtr_fail(call, "%s has %s = %" PRId64 ", but %s is %" PRId64, source, name, size, name,
              known->size);
  } else if (size < 0) {
    kdtr_fail(call, "axis %s cannot have the size %" PRId64, name, size);
  } else if (!kdtr_is_name_(name) || call->axis_count_ == KDTR_MAX_AXES) {
    kdtr_fail(call, "axis '%s': a bad name, or over the limit of %d axes", name, KDTR_MAX_AXES);
  } else {
    kdtr_axis_* axis = &call->axes_[call->axis_count_++];
    memcpy(axis->name, name, strlen(name) + 1);
    axis->size = size;
  }
}

// Gives a size to an axis that no input has, or holds the inputs to it.
static inline void kdtr_set_axis(kdtr_call* call, const char* name, int64_t size) {
  kdtr_bind_(call, "the op", name, size);
}

// An axis's size, or 0 on failure.
static inline int64_t kdtr_axis(kdtr_call* call, const char* name) {
  const kdtr_axis_* axis = kdtr_find_axis_(call, name);
  if (!axis) kdtr_fail(call, "axis %s has no size: no input has it, and it was not set", name);
  return axis ? axis->size : 0;
}

// One character more than a name may have, so that a long name stays too long when it is cut.
typedef char kdtr_word_[KDTR_MAX_NAME + 2];

static inline int kdtr_split_axes_(kdtr_call* call, const char* axes, kdtr_word_* names) {
  int rank = 0;
  for (const char* at = axes; *(at += strspn(at, " ")); at += strcspn(at, " ")) {
    if (rank == KDTR_MAX_RANK) {
      kdtr_fail(call, "\"%s\" has more than %d axes", axes, KDTR_MAX_RANK);
      break;
    }
    snprintf(names[rank++], sizeof *names, "%.*s", (int)strcspn(at, " "), at);
  }
  return rank;
}

static inline void kdtr_join_(kdtr_word_ joined, const char* prefix, const char* name) {
  if (snprintf(joined, sizeof(kdtr_word_), "%s%s", prefix, name) < 0) joined[0] = '\0';
}

// An argument as it came, or NULL if it was not given, which is no error.
static inline const kdtr_array* kdtr_argument(const kdtr_call* call, const char* name) {
  kdtr_word_ entry;
  kdtr_join_(entry, "in/", name);
  return kdtr_find(&call->request, entry);
}

// The elements of an argument that must have this type and these axes. NULL once the call failed.
static inline const void* kdtr_input(kdtr_call* call, const char* name, kdtr_type type,
                                     const char* axes) {
  kdtr_word_ names[KDTR_MAX_RANK];
  const int rank = kdtr_split_axes_(call, axes, names);
  const kdtr_array* entry = kdtr_argument(call, name);
  if (!kdtr_expect_(&call->reply, entry, name, type, rank)) return NULL;
  for (int axis = 0; axis < rank; ++axis) kdtr_bind_(call, name, names[axis], entry->shape[axis]);
  return kdtr_failed(call) ? NULL : entry->data;
}

// Adds an output of zeros, and returns its elements for you to fill. NULL once the call failed.
static inline void* kdtr_output(kdtr_call* call, const char* name, kdtr_type type,
                                const char* axes) {
  kdtr_word_ entry, names[KDTR_MAX_RANK];
  int64_t shape[KDTR_MAX_RANK] = {0};
  const int rank = kdtr_split_axes_(call, axes, names);
  for (int axis = 0; axis < rank; ++axis) shape[axis] = kdtr_axis(call, names[axis]);
  kdtr_join_(entry, "out/", name);
  return kdtr_add(&call->reply, entry, type, rank, shape);
}

// ---- Serving ------------------------------------------------------------------------------------

typedef struct {
  FILE *requests, *replies;
} kdtr_pipes_;

// Keeps the protocol's pipes from the rest of the program, whose prints then go to stderr.
static inline bool kdtr_claim_pipes_(kdtr_pipes_* pipes) {
#if defined(KDTR_POSIX_)
  const int nothing = open("/dev/null", O_RDONLY);
  pipes->requests = fdopen(dup(STDIN_FILENO), "rb");
  pipes->replies = fdopen(dup(STDOUT_FILENO), "wb");
  if (nothing < 0 || !pipes->requests || !pipes->replies || dup2(nothing, STDIN_FILENO) < 0 ||
      dup2(STDERR_FILENO, STDOUT_FILENO) < 0) {
    perror("kdtr.h: cannot take over stdin and stdout");
    return false;
  }
  close(nothing);
  // Only now, so that earlier prints which are still in the buffer go to stderr as well.
  fflush(stdout);
  setvbuf(stdout, NULL, _IONBF, 0);  // a print just before a crash is the one that matters
#else
#if defined(_WIN32)
  _setmode(_fileno(stdin), _O_BINARY);
  _setmode(_fileno(stdout), _O_BINARY);
#endif
  pipes->requests = stdin;
  pipes->replies = stdout;
#endif
  return true;
}

static inline void kdtr_close_pipes_(kdtr_pipes_* pipes) {
  fclose(pipes->requests);
  fclose(pipes->replies);
}

// Sends and frees `message`. One that has an error, or cannot be encoded, becomes the text `label`.
static inline bool kdtr_send_(kdtr_bundle* message, const char* label, FILE* replies) {
  if (!kdtr_write(message, replies) && !ferror(replies)) {
    char cause[KDTR_ERROR_SIZE];
    memcpy(cause, message->error, sizeof cause);
    kdtr_free(message);
    kdtr_add_text(message, label, cause);
    kdtr_write(message, replies);
  }
  const bool sent = !message->error[0];
  if (!sent) fprintf(stderr, "kdtr.h: %s\n", message->error);
  kdtr_free(message);
  return sent;
}

static inline bool kdtr_say_hello_(const kdtr_op* ops, size_t count, FILE* replies) {
  kdtr_bundle hello;
  kdtr_init(&hello);
  int32_t* protocol = (int32_t*)kdtr_add(&hello, "protocol", KDTR_I32, 0, NULL);
  if (protocol) *protocol = KDTR_PROTOCOL;
  for (size_t i = 0; i < count; ++i) {
    kdtr_word_ entry;
    kdtr_join_(entry, "ops/", ops[i].name);
    kdtr_add_text(&hello, entry, ops[i].optional ? ops[i].optional : "");
  }
  const bool sound = !hello.error[0];
  return kdtr_send_(&hello, "error", replies) && sound;
}

static inline void kdtr_run_(const kdtr_op* op, kdtr_call* call) {
#if defined(KDTR_EXCEPTIONS_)
  try {
    op->run(call);
  } catch (const std::exception& error) {
    kdtr_fail(call, "%s", error.what());
  } catch (...) {
    kdtr_fail(call, "%s threw something that is not a std::exception", op->name);
  }
#else
  op->run(call);
#endif
}

static inline void kdtr_dispatch_(const kdtr_op* ops, size_t count, kdtr_call* call) {
  const char* name = kdtr_get_text(&call->request, "meta/op");
  size_t at = 0;
  while (name && at < count && strcmp(ops[at].name, name)) ++at;
  if (!name) {
    kdtr_fail(call, "bad request: %s", call->request.error);
  } else if (at == count) {
    kdtr_fail(call, "this port has no op %s", name);
  } else {
    kdtr_run_(&ops[at], call);
    if (call->request.error[0]) kdtr_fail(call, "%s", call->request.error);
  }
}

// Answers requests until stdin ends, and returns a status for main to return.
static inline int kdtr_serve(const kdtr_op* ops, size_t count) {
  kdtr_pipes_ pipes;
  if (!kdtr_claim_pipes_(&pipes)) return EXIT_FAILURE;
  bool ok = kdtr_say_hello_(ops, count, pipes.replies);
  // ungetc returns EOF when it is given EOF, so this peeks.
  while (ok && ungetc(getc(pipes.requests), pipes.requests) != EOF) {
    kdtr_call call;
    memset(&call, 0, sizeof call);
    // After an unreadable request there is no telling where the next one starts.
    ok = kdtr_read(&call.request, pipes.requests);
    kdtr_dispatch_(ops, count, &call);
    ok = kdtr_send_(&call.reply, call.failure_ ? call.failure_ : "error", pipes.replies) && ok;
    kdtr_free(&call.request);
  }
  ok = ok && !ferror(pipes.requests);
  kdtr_close_pipes_(&pipes);
  return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

// In place of kdtr_serve: tells the checker why the port cannot start, as when there is no GPU.
static inline int kdtr_refuse(const char* reason) {
  kdtr_pipes_ pipes;
  kdtr_bundle hello;
  if (!kdtr_claim_pipes_(&pipes)) return EXIT_FAILURE;
  kdtr_init(&hello);
  kdtr_error_(&hello, "%s", reason);
  kdtr_send_(&hello, "error", pipes.replies);
  kdtr_close_pipes_(&pipes);
  return EXIT_FAILURE;
}

// ---- C++: the same with types. These throw on failure, and kdtr_serve sends the message ---------

#if defined(KDTR_EXCEPTIONS_)
namespace kdtr {

template <typename T>
struct type_of;  // specialise it for a type of your own, such as __half

#define KDTR_TYPE_OF_(T, code)                            \
  template <>                                             \
  struct type_of<T> {                                     \
    static constexpr kdtr_type value() { return (code); } \
  }
KDTR_TYPE_OF_(bool, KDTR_BOOL);
KDTR_TYPE_OF_(uint8_t, KDTR_U8);
KDTR_TYPE_OF_(int8_t, KDTR_I8);
KDTR_TYPE_OF_(uint16_t, KDTR_U16);
KDTR_TYPE_OF_(int16_t, KDTR_I16);
KDTR_TYPE_OF_(uint32_t, KDTR_U32);
KDTR_TYPE_OF_(int32_t, KDTR_I32);
KDTR_TYPE_OF_(uint64_t, KDTR_U64);
KDTR_TYPE_OF_(int64_t, KDTR_I64);
KDTR_TYPE_OF_(float, KDTR_F32);
KDTR_TYPE_OF_(double, KDTR_F64);
#undef KDTR_TYPE_OF_

// Throws if the call has failed.
static inline void check(const kdtr_call* call) {
  if (kdtr_failed(call)) throw std::runtime_error(call->reply.error);
}

template <typename T>
static inline const T* input(kdtr_call* call, const char* name, const char* axes) {
  const void* data = kdtr_input(call, name, type_of<T>::value(), axes);
  check(call);
  return static_cast<const T*>(data);
}

// nullptr if the argument was not given.
template <typename T>
static inline const T* optional(kdtr_call* call, const char* name, const char* axes) {
  return kdtr_argument(call, name) ? input<T>(call, name, axes) : nullptr;
}

template <typename T>
static inline T scalar(kdtr_call* call, const char* name) {
  return *input<T>(call, name, "");
}

template <typename T>
static inline T scalar(kdtr_call* call, const char* name, T fallback) {
  return kdtr_argument(call, name) ? scalar<T>(call, name) : fallback;
}

// Every element starts as `fill`.
template <typename T>
static inline T* output(kdtr_call* call, const char* name, const char* axes, T fill = T()) {
  T* data = static_cast<T*>(kdtr_output(call, name, type_of<T>::value(), axes));
  check(call);
  kdtr_word_ entry;
  kdtr_join_(entry, "out/", name);
  for (size_t left = kdtr_find(&call->reply, entry)->count; left;) data[--left] = fill;
  return data;
}

}  // namespace kdtr
#endif

#endif  // KDTR_H_
