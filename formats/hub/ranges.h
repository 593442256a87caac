/* Fills a partial file over several connections, one thread for each. The calling thread hashes the content
 * as its holes close, saves the record of what has arrived, and is the only one that calls the observer. */
#ifndef FORMATS_HUB_RANGES_H
#define FORMATS_HUB_RANGES_H

#include "formats/hub/partial.h"
#include "formats/hub/sha256.h"

/* File servers limit the speed of each connection. huggingface_hub's snapshot_download also uses eight. */
enum { MAX_CONNECTIONS = 8 };

/* Fetches what `partial` lacks from `url`, and gives the SHA-256 of the whole. Progress is in bytes of this
 * file. After a failure, what has arrived is recorded for the next run. */
Status ranges_fetch(HttpClient *http, const char *url, PartialFile *partial, const Observer *observer,
                    char digest[SHA256_HEX_DIGITS + 1]);

#endif
