#include "bench/hits/policies.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "io/base/basics.h"

static const NamedPolicy BUILT_IN[] = {
    {.name = "lfu", .method = EVICT_BY_WORTH, .kind = POLICY_LFU},
    {.name = "lfu-aged", .method = EVICT_BY_WORTH, .kind = POLICY_LFU_AGED},
    {.name = "lfu-plain", .method = EVICT_BY_WORTH, .kind = POLICY_LFU_PLAIN},
    {.name = "lru", .method = EVICT_BY_WORTH, .kind = POLICY_LRU},
    {.name = "arc", .method = EVICT_BY_CALLBACKS, .callbacks = &ARC_POLICY},
    {.name = "s3-fifo", .method = EVICT_BY_CALLBACKS, .callbacks = &S3_FIFO_POLICY},
    {.name = "belady", .method = EVICT_BY_FUTURE},
};

static Status load_policy(const char *path, NamedPolicy *policy) {
    policy->method = EVICT_BY_CALLBACKS;
    policy->library = dlopen(path, RTLD_NOW);
    if (!policy->library)
        return FAIL(STATUS_IO, "cannot load a policy: %s", dlerror());
    const offload_eviction_policy *callbacks = dlsym(policy->library, "offload_bench_policy");
    if (!callbacks)
        return FAIL(STATUS_UNSUPPORTED, "%s does not define offload_bench_policy; see offload_policy.h",
                    path);
    if (callbacks->version != OFFLOAD_POLICY_VERSION)
        return FAIL(STATUS_UNSUPPORTED,
                    "%s has version %u of the policy interface, but this offload has version %d", path,
                    callbacks->version, OFFLOAD_POLICY_VERSION);
    if (!callbacks->create || !callbacks->destroy || !callbacks->hit || !callbacks->evict ||
        !callbacks->insert)
        return FAIL(STATUS_UNSUPPORTED, "%s must set create, destroy, hit, evict and insert", path);
    policy->callbacks = callbacks;
    return STATUS_OK;
}

static Status find_plain_name(const char *name, NamedPolicy *policy) {
    if (strchr(name, '/'))
        return load_policy(name, policy);
    for (size_t i = 0; i < COUNT_OF(BUILT_IN); i++) {
        if (strcmp(name, BUILT_IN[i].name) == 0) {
            *policy = BUILT_IN[i];
            return STATUS_OK;
        }
    }
    return FAIL(STATUS_INVALID, "--policy: '%s' is not one of " POLICY_NAMES ", nor a path such as ./mine.so",
                name);
}

Status named_policy_find(const char *name, size_t length, NamedPolicy *policy) {
    *policy = (NamedPolicy){0};
    char plain[sizeof policy->name];
    if (length >= sizeof plain)
        return FAIL(STATUS_INVALID, "--policy: a name or path may have at most %zu bytes", sizeof plain - 1);
    snprintf(plain, sizeof plain, "%.*s", (int)length, name);
    char *suffix = strrchr(plain, ':');
    bool by_layer = suffix && strcmp(suffix, ":layer") == 0;
    if (by_layer)
        *suffix = '\0';
    TRY(find_plain_name(plain, policy));
    policy->by_layer = by_layer;
    snprintf(policy->name, sizeof policy->name, "%.*s", (int)length, name);
    return STATUS_OK;
}

void named_policy_release(NamedPolicy *policy) {
    if (policy->library)
        dlclose(policy->library);
}
