/* Reads a model's hf: name and the environment variables of huggingface_hub. */
#ifndef FORMATS_HUB_SETTINGS_H
#define FORMATS_HUB_SETTINGS_H

#include "io/http/settings.h"

#define HUB_SPEC_PREFIX "hf:"

Status hub_settings_read(const char *spec, HubSettings *settings);
/* Finds the folder that holds the downloads. It may not exist yet. */
Status hub_cache_folder(char path[PATH_MAX]);

#endif
