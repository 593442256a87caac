/* What the fuzz targets share. A target takes any bytes, and aborts if a promise is broken. */
#ifndef TESTS_FUZZ_FUZZ_H
#define TESTS_FUZZ_FUZZ_H

#include "io/base/bytes.h"
#include "runtime/offload.h"

typedef void Target(Span input);

Target fuzz_gguf, fuzz_safetensors, fuzz_pack, fuzz_state, fuzz_trace;
Target fuzz_tokenizer, fuzz_jinja, fuzz_reply, fuzz_schema, fuzz_api;

/* Exits if there is no such target. */
Target *fuzz_start(const char *name);

#define REQUIRE(condition) ((condition) ? (void)0 : fail_requirement(#condition, __FILE__, __LINE__))
_Noreturn void fail_requirement(const char *condition, const char *file, int line);

/* An input of several parts has a NUL after each but the last. */
Span take_part(Span *input);
/* The caller frees it. */
char *take_text(Span *input);

/* A folder of this process's own. */
const char *scratch_folder(void);
/* Writes a file there and pads it with zeros to `size`. The path lasts until the next call. */
const char *scratch_file(const char *name, Span bytes, size_t size);
void scratch_clear(void);

/* The model that OFFLOAD_FUZZ_MODEL names, opened once. */
offload_model *standing_model(void);

#endif
