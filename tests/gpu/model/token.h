/* Follows a recorded token (see kernels/gpu_graph.h), whose kernels cannot write to the mailbox here. */
#ifndef TESTS_GPU_MODEL_TOKEN_H
#define TESTS_GPU_MODEL_TOKEN_H

struct Cuda;

enum { NO_TOKEN_LAYER = -1 };

/* What a launch is to its token. */
struct TokenRole {
    int posted_layer = NO_TOKEN_LAYER;  /* has been posted when the launch starts */
    int awaited_layer = NO_TOKEN_LAYER; /* must have been answered before it can start */
    bool runs_experts = false;          /* its jobs are on the GPU, so its arguments do not show its work */
    double seconds = 0;                 /* of those jobs, and of the other work that was recorded with it */
};

void token_wrap_operations(Cuda *cuda);
/* Adds work to the next launch that is recorded. Returns false if no token is being recorded. */
bool token_add_work(double seconds);
/* Call this once for each launch. */
TokenRole token_next_role();
void token_note_post(int layer, double time);
/* Returns when the GPU is free to go on after a layer with a miss, or infinity if the host has yet to say. */
double token_answer_time(int layer);
/* Shows the host the posts that have been made by now. Returns the time of the first that it had not seen, or
 * infinity if that is not known. */
double token_show_posts();

#endif
