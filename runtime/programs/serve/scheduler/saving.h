/* Saves conversations to the store. While replies are running that is done a little at a time, so that they
 * keep flowing. */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_SAVING_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_SAVING_H

#include "runtime/programs/serve/scheduler/engine.h"

void saving_save_now(Conversation *conversation);
/* Asks for a conversation that is not running to be saved in the coming steps. Returns false once it has
 * been. */
bool saving_ask_for(Conversation *conversation);
/* Orders a prefix or a checkpoint of a running conversation, which must have no other order. */
void saving_order(Conversation *conversation, SaveOrder order);
bool saving_has_order(const Conversation *conversation);
/* Returns whether any conversation has an order. */
bool saving_is_awaited(Engine *engine);
/* Returns whether a running conversation must sit passes out, since they would overwrite what is being saved.
 */
bool saving_holds_back(const Conversation *conversation);

/* Works on the saves for a short while. Returns false if there is nothing to do yet. */
bool saving_take_turn(Engine *engine);
/* Abandons the conversation's saving, if that is under way. Call it before its session or tokens change. */
void saving_stop(Conversation *conversation);

#endif
