/* Compressed segments that are made out of order are written where they would lie uncompressed. This moves
 * them together, within the file. */
#ifndef RUNTIME_PACKER_GAPS_H
#define RUNTIME_PACKER_GAPS_H

#include "formats/pack/output.h"
#include "io/base/report.h"
#include "runtime/packer/layout.h"

/* Puts the new offsets into the index. It goes on from wherever an earlier call was stopped, and gives
 * STATUS_DAMAGED if a segment is in neither of its places. Progress is STAGE_LOAD, in planned bytes. */
Status gaps_close(PackOutput *output, PackLayout *layout, const Observer *observer);

#endif
