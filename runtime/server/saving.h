/* Putting the seats' conversations into the store: at once when the seat is needed, and otherwise a little at
 * a time, so that a crash loses no idle conversation and the others' replies keep flowing. */
#ifndef RUNTIME_SERVER_SAVING_H
#define RUNTIME_SERVER_SAVING_H

#include "runtime/server/engine.h"

void saving_save_now(Seat *seat);
/* One short step towards saving the idle seats. Returns false if there is nothing to do yet. */
bool saving_step(Engine *engine);
/* Before the seat's session or tokens change. */
void saving_stop(const Seat *seat);

#endif
