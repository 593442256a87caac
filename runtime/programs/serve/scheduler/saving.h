/* Saves conversations to the store. While replies are running that is done a little at a time, so that they
 * keep flowing. */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_SAVING_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_SAVING_H

#include "runtime/programs/serve/scheduler/engine.h"

void saving_save_now(Conversation *conversation);
/* Asks for an idle conversation to be saved in the coming steps. Returns false once it has been. */
bool saving_ask_for(Conversation *conversation);
/* Takes one short step towards saving the idle conversations. Returns false if there is nothing to do yet. */
bool saving_step(Engine *engine);
/* Abandons the conversation's saving, if that is under way. Call it before its session or tokens change. */
void saving_stop(const Conversation *conversation);

#endif
