/* Reads a model's hf: name and the environment variables of huggingface_hub. */
#ifndef FORMATS_HUB_SETTINGS_H
#define FORMATS_HUB_SETTINGS_H

#include "io/http/settings.h"

#define HUB_SPEC_PREFIX "hf:"

Status hub_settings_read(const char *spec, HubSettings *settings);

#endif
