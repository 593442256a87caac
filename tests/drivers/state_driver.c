/* state-driver MODEL KV_TYPE TOKEN... writes the saved session of a prompt to stdout. */
#include <stdio.h>
#include <stdlib.h>

#include "runtime/offload.h"

enum { MAX_TOKENS = 256, FIRST_TOKEN = 3 };

int main(int argc, char **argv) {
    if (argc <= FIRST_TOKEN || argc > FIRST_TOKEN + MAX_TOKENS)
        return 2;
    int32_t tokens[MAX_TOKENS];
    for (int i = FIRST_TOKEN; i < argc; i++)
        tokens[i - FIRST_TOKEN] = (int32_t)strtol(argv[i], NULL, 10);
    offload_model_options options = {
        .size = sizeof options, .kv_type = (offload_kv_type)strtol(argv[2], NULL, 10), .no_profile = true};
    offload_model *model = NULL;
    offload_session *session = NULL;
    bool failed = offload_model_open(argv[1], &options, &model) ||
                  offload_session_create(model, NULL, &session) ||
                  offload_session_prefill(session, tokens, argc - FIRST_TOKEN);
    size_t size = failed ? 0 : offload_session_state_size(session);
    void *state = failed ? NULL : malloc(size);
    failed = !state || offload_session_save(session, state, size) || fwrite(state, 1, size, stdout) != size;
    if (failed)
        fprintf(stderr, "%s\n", offload_last_error());
    free(state);
    offload_session_destroy(session);
    offload_model_close(model);
    return failed;
}
