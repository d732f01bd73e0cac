// Prints the logits of a model's MTP block as llama.cpp computes them: one row of floats for each token.
//
// The block is given each token with the model's final state at the token before, and zeros at the first.
//
// Usage: mtp MODEL TOKEN...

#include <stdio.h>
#include <stdlib.h>

#include "batch.h"

enum { CONTEXT = 512 };

// `state` is NULL for the model itself.
static bool feed(struct llama_context *context, const char *token, llama_pos position, const float *state) {
    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    const struct llama_embd row = {state, 1, (size_t)llama_model_n_embd(llama_get_model(context))};
    const bool sound = add_token(batch, token, position) == 0 &&
                       (!state || llama_batch_ext_set_embd_state(batch, 0, row)) &&
                       llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0;
    llama_batch_ext_free(batch);
    return sound;
}

int main(int argc, char **argv) {
    if (argc < 3 || argc - 2 > CONTEXT) {
        (void)fputs("usage: mtp MODEL TOKEN...\n", stderr);
        return EXIT_FAILURE;
    }
    struct llama_model *model = load_with_mtp(argv[1]);
    if (!model) {
        return EXIT_FAILURE;
    }
    struct llama_context_params plain = plain_context(CONTEXT);
    struct llama_context_params with_states = plain;
    with_states.embeddings = true;
    with_states.pooling_type = LLAMA_POOLING_TYPE_NONE;
    plain.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    struct llama_context *whole = llama_init_from_model(model, with_states);
    struct llama_context *block = llama_init_from_model(model, plain);

    float *zeros = calloc((size_t)llama_model_n_embd(model), sizeof(float));
    bool sound = whole && block && zeros;
    for (int position = 0; sound && position < argc - 2; position++) {
        const char *token = argv[2 + position];
        sound = feed(block, token, position, position == 0 ? zeros : llama_get_embeddings_ith(whole, 0)) &&
                write_row(block, 0, stdout) && feed(whole, token, position, NULL);
    }
    free(zeros);
    return sound && fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
