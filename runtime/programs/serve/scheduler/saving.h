/* Putting the seats' conversations into the store. While replies are running that is done a little at a time,
 * so that they keep flowing. */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_SAVING_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_SAVING_H

#include "runtime/programs/serve/scheduler/engine.h"

void saving_save_now(Conversation *conversation);
/* Has an idle seat saved in the coming steps. Returns false once it has been. */
bool saving_ask_for(Conversation *conversation);
/* One short step towards saving the idle seats. Returns false if there is nothing to do yet. */
bool saving_step(Engine *engine);
/* Before the seat's session or tokens change. */
void saving_stop(const Conversation *conversation);

#endif
