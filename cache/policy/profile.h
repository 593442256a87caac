/* How often each expert of a model is used in the long run, kept between runs so that the next one
 * can warm its cache. The file is only a hint, so trouble with it is never an error.
 * docs/reference/file-formats.md specifies it. */
#ifndef CACHE_POLICY_PROFILE_H
#define CACHE_POLICY_PROFILE_H

#include "cache/policy/policy.h"

typedef struct Profile Profile;

Status profile_create(CacheShape shape, Profile **profile);
size_t profile_bytes(CacheShape shape);
void profile_destroy(Profile *profile);

/* Takes what policy_observe takes. */
void profile_record(Profile *profile, uint32_t layer, const uint16_t *routes, uint32_t tokens);
/* For each key, the share of tokens that chose it. The profile owns the array. */
const float *profile_usage(Profile *profile);

/* model_id is any number that tells this model from others. Loading replaces what was recorded; it
 * returns false and changes nothing if the file is missing, damaged or for another model. */
bool profile_load(Profile *profile, uint64_t model_id);
/* False if nothing has been recorded or the cache folder cannot be written. */
bool profile_save(Profile *profile, uint64_t model_id);

#endif
