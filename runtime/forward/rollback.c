#include "runtime/forward/rollback.h"

struct Replay {
    Replay *next;
    ReplayFunction *run;
    const void *owner;
    Place place;
    Buffer inputs[MAX_REPLAY_INPUTS];
};

static Replay *take_replay(Scratch *scratch, const Buffer *inputs, size_t count, Buffer *copies) {
    for (size_t i = 0; i < count; i++)
        if (inputs[i].columns > 0)
            copies[i] = scratch_lasting_buffer(scratch, inputs[i].rows, inputs[i].columns);
    return scratch_lasting_host_memory(scratch, sizeof(Replay));
}

void rollback_measure(Scratch *scratch, const Buffer *inputs, size_t count) {
    Buffer copies[MAX_REPLAY_INPUTS];
    if (scratch->keeps_inputs)
        take_replay(scratch, inputs, count, copies);
}

void rollback_record(Pass *pass, ReplayFunction *replay, const void *owner, const Buffer *inputs,
                     size_t count) {
    if (!pass->scratch.keeps_inputs)
        return;
    Replay record = {.next = pass->replays, .run = replay, .owner = owner, .place = pass->scratch.place};
    pass->replays = take_replay(&pass->scratch, inputs, count, record.inputs);
    *pass->replays = record;
    for (size_t i = 0; i < count; i++)
        if (inputs[i].columns > 0)
            pass->device->ops->copy(pass->device, record.inputs[i], inputs[i]);
}

void rollback_run(Pass *pass) {
    for (uint32_t i = 0; i < pass->request.sequence_count; i++) {
        Sequence kept = pass->request.sequences[i];
        if (pass->kept_rows[i] == kept.rows)
            continue;
        kept.rows = pass->kept_rows[i];
        for (const Replay *replay = pass->replays; replay; replay = replay->next) {
            ScratchSize mark = scratch_mark(&pass->scratch);
            pass_use(pass, replay->place);
            replay->run(replay->owner, pass, &kept, replay->inputs);
            scratch_release(&pass->scratch, mark);
        }
    }
    pass_add_time(pass, WORK_ATTENTION);
}
