/* Reads a spec: the name of a model on the hub, as hf:OWNER/NAME[:QUANT] or as the address of its page. */
#ifndef FORMATS_HUB_SPEC_H
#define FORMATS_HUB_SPEC_H

#include "io/http/settings.h"

/* Fills in the settings' repository and quant. Their endpoint must be set. */
Status spec_parse(const char *spec, HubSettings *settings);

#endif
