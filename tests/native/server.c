// Ops that try each part of kdtr.h's serving. It is valid as C and as C++.

#include <kdtr.h>

static void scale_rows(kdtr_call* call) {
  const float* x = (const float*)kdtr_input(call, "x", KDTR_F32, "B N");
  const float* by = (const float*)kdtr_input(call, "by", KDTR_F32, " B ");
  float* y = (float*)kdtr_output(call, "y", KDTR_F32, "B N");
  if (kdtr_failed(call)) return;
  const int64_t columns = kdtr_axis(call, "N");
  for (int64_t i = 0; i < kdtr_axis(call, "B") * columns; ++i) y[i] = x[i] * by[i / columns];
}

static void noisy(kdtr_call* call) {
  printf("stdin gives %d\n", getchar());
  kdtr_output(call, "done", KDTR_BOOL, "");
}

static void rambling(kdtr_call* call) {
  char text[2001] = {0};
  for (int i = 0; i < 2000; i += 2) memcpy(text + i, "\xc3\xa9", 2);
  kdtr_fail(call, "%s", text);
}

static void picky(kdtr_call* call) { kdtr_unsupported(call, "N is over 128"); }

static void faulty(kdtr_call* call) { kdtr_fault(call, "wrote past y"); }
static void unsized(kdtr_call* call) { kdtr_output(call, "y", KDTR_F32, "Q"); }
static void seven_axes(kdtr_call* call) { kdtr_input(call, "x", KDTR_F32, "A B C D E F G"); }
static void bad_text(kdtr_call* call) { kdtr_add_text(&call->reply, "out/note", "\xff"); }
static void lookup(kdtr_call* call) { kdtr_get(&call->request, "in/x", KDTR_F32, 1); }

#ifdef __cplusplus
static void throwing(kdtr_call* call) {
  if (kdtr::scalar<int32_t>(call, "code") == 0) throw std::runtime_error("thrown on purpose");
  throw 1;
}
#endif

int main(int count, char** words) {
  const kdtr_op ops[] = {
      {"scale_rows", "one two", scale_rows},
      {"noisy", NULL, noisy},
      {"rambling", "", rambling},
      {"faulty", "", faulty},
      {"picky", "", picky},
      {"unsized", "", unsized},
      {"seven_axes", "", seven_axes},
      {"bad_text", "", bad_text},
      {"lookup", "", lookup},
#ifdef __cplusplus
      {"throwing", "", throwing},
#endif
  };
  printf("starting\n");
  return count > 1 ? kdtr_refuse(words[1]) : kdtr_serve(ops, sizeof ops / sizeof *ops);
}
