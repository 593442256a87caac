/* Saves conversations to the store. While replies are running that is done a little at a time, so that they
 * keep flowing. */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_SAVING_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_SAVING_H

#include "runtime/programs/serve/scheduler/engine.h"

void saving_save_now(Conversation *conversation);
/* Schedules a save of an idle or parked conversation, if it has changed since its last one. Returns whether a
 * save is still pending. */
bool saving_schedule_whole(Conversation *conversation);
/* Schedules a prefix or a checkpoint of a running conversation, which must have no pending save. */
void saving_schedule(Conversation *conversation, SaveTask task);
bool saving_is_pending(const Conversation *conversation);
bool saving_any_pending(Engine *engine);
/* Returns whether the conversation's job must wait, because a pass would overwrite the state being saved. */
bool saving_pauses_job(const Conversation *conversation);

/* Writes for a short while, between two passes. Returns false if there is nothing to save yet. */
bool saving_take_turn(Engine *engine);
/* Abandons the conversation's saving, if that is under way. Call it before its session or tokens change. */
void saving_stop(Conversation *conversation);

#endif
