/* What the user asked for: the model's name, and the environment variables of huggingface_hub. */
#ifndef IO_HTTP_SETTINGS_H
#define IO_HTTP_SETTINGS_H

#include <limits.h>
#include <stdbool.h>

#include "io/base/error.h"

typedef struct {
    char repository[200];            /* OWNER/NAME */
    char quant[512];                 /* may be empty */
    char endpoint[1024];             /* with no final slash */
    char token[2048];                /* may be empty */
    char cache[PATH_MAX];            /* the folder that holds models--OWNER--NAME */
    const char *ca_file, *ca_folder; /* NULL for the system's; they point into the environment */
    double stall_seconds;
    bool offline;
} HubSettings;

#endif
