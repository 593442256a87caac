#include "runtime/forward/pieces.h"

static SharedRows rows_of_piece(SharedRows whole, RowRange piece) {
    if (whole.here.rows > 0)
        whole.here = buffer_rows(whole.here, piece.first, piece.count);
    return whole;
}

/* Makes the pass look as if it had only the piece's rows. `sequence` receives their part of the sequence. */
static void narrow_to_piece(Pass *pass, const Pass *whole, RowRange piece, Sequence *sequence) {
    const Network *network = pass->resources.network;
    *sequence = whole->request.sequences[0];
    sequence->position += piece.first;
    sequence->rows = piece.count;
    pass->request.sequences = sequence;
    pass->request.tokens = whole->request.tokens + piece.first;
    pass->request.rows = piece.count;
    pass->kept_rows[0] = piece.count;
    pass->rows_before = piece.first;
    pass->rows_after = whole->request.rows - piece.first - piece.count;
    pass->request.outputs.logits = whole->request.outputs.logits;
    if (pass->rows_after > 0 && whole->request.outputs.logits == LOGITS_OF_LAST_ROWS)
        pass->request.outputs.logits = LOGITS_NONE;
    pass->routes = whole->routes + (size_t)piece.first * network->moe.layers * network->moe.top_k;
    pass->stream = rows_of_piece(whole->stream, piece);
    for (uint32_t i = 0; i < network->preparation_count; i++)
        pass->prepared[i].rows = rows_of_piece(whole->prepared[i].rows, piece);
}

Status pieces_run_step(Pass *pass, const Layer *step) {
    const Pass whole = *pass;
    uint32_t rows = whole.request.rows;
    /* The cache learns and guesses from the last piece, so that one must not be a small remainder. */
    uint32_t piece_rows = divide_up(rows, divide_up(rows, whole.request.piece_rows));
    Sequence sequence;
    Status status = STATUS_OK;
    for (uint32_t first = 0; first < rows && status == STATUS_OK; first += piece_rows) {
        narrow_to_piece(pass, &whole, (RowRange){first, min_u64(piece_rows, rows - first)}, &sequence);
        if (pass->resources.cache)
            expert_cache_expect_more_rows(pass->resources.cache, pass->rows_after > 0);
        status = pass_check(pass);
        if (status == STATUS_OK)
            status = layer_run(step, pass, pass->stream.here, pass->stream.here);
    }
    narrow_to_piece(pass, &whole, (RowRange){0, rows}, &sequence);
    pass->request = whole.request;
    return status;
}

static size_t backup_bytes(const Layer *layer, uint32_t position) {
    return layer->forgets && position > 0
               ? round_up(layer->state->saved_bytes(layer, position), sizeof(double))
               : 0;
}

void *pieces_take_backup_room(Scratch *scratch, const Network *network, uint32_t position) {
    size_t bytes = 0;
    for (uint32_t i = 0; i < network->stateful_count; i++)
        bytes += backup_bytes(network->stateful[i], position);
    return scratch_lasting_host_memory(scratch, bytes);
}

static void copy_states(const Pass *pass, bool restores) {
    const Network *network = pass->resources.network;
    const Sequence *sequence = pass->request.sequences;
    uint8_t *backup = pass->state_backup;
    for (uint32_t i = 0; i < network->stateful_count; i++) {
        const Layer *layer = network->stateful[i];
        Device *device = pass->scratch.devices[network_state_place(network, i)];
        if (!layer->forgets || sequence->position == 0)
            continue;
        if (restores)
            layer->state->restore(layer, sequence->states[i], device, sequence->position, backup);
        else
            layer->state->save(layer, sequence->states[i], device, sequence->position, backup);
        backup += backup_bytes(layer, sequence->position);
    }
}

void pieces_back_up_states(Pass *pass) {
    pass->state_backup =
        pieces_take_backup_room(&pass->scratch, pass->resources.network, pass->request.sequences->position);
    copy_states(pass, false);
}

void pieces_restore_states(Pass *pass) {
    copy_states(pass, true);
}
