// Prints the logits of a model's MTP block as llama.cpp computes them: one row of floats for each token.
//
// The block is given each token with the model's final state at the token before, and zeros at the first.
//
// Usage: mtp MODEL TOKEN...

#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

enum { CONTEXT = 512, DECIMAL = 10 };

static void report(enum ggml_log_level level, const char *message, void *stream) {
    if (level == GGML_LOG_LEVEL_ERROR) {
        (void)fputs(message, stream);
    }
}

// `state` is NULL for the model itself.
static bool feed(struct llama_context *context, llama_token token, llama_pos position, float *state) {
    int32_t one = 1;
    int8_t wanted = 1;
    llama_seq_id sequence = 0;
    llama_seq_id *sequences = &sequence;
    const struct llama_batch batch = {1, &token, state, &position, &one, &sequences, &wanted};
    return llama_decode(context, batch) == 0;
}

int main(int argc, char **argv) {
    if (argc < 3 || argc - 2 > CONTEXT) {
        (void)fputs("usage: mtp MODEL TOKEN...\n", stderr);
        return EXIT_FAILURE;
    }
    llama_log_set(report, stderr);
    llama_backend_init();

    ggml_backend_dev_t none = NULL;
    struct llama_model_params on_host = llama_model_default_params();
    on_host.devices = &none;
    on_host.n_gpu_layers = 0;
    struct llama_model *model = llama_model_load_from_file(argv[1], on_host);
    if (!model) {
        return EXIT_FAILURE;
    }
    struct llama_context_params plain = llama_context_default_params();
    plain.n_ctx = CONTEXT;
    plain.n_threads = plain.n_threads_batch = 1;
    plain.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context_params with_states = plain;
    with_states.embeddings = true;
    with_states.pooling_type = LLAMA_POOLING_TYPE_NONE;
    plain.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    struct llama_context *whole = llama_init_from_model(model, with_states);
    struct llama_context *block = llama_init_from_model(model, plain);

    const size_t width = (size_t)llama_vocab_n_tokens(llama_model_get_vocab(model));
    float *zeros = calloc((size_t)llama_model_n_embd(model), sizeof(float));
    bool sound = whole && block && zeros;
    for (int position = 0; sound && position < argc - 2; position++) {
        const llama_token token = (llama_token)strtol(argv[2 + position], NULL, DECIMAL);
        sound = feed(block, token, position, position == 0 ? zeros : llama_get_embeddings_ith(whole, 0)) &&
                fwrite(llama_get_logits_ith(block, 0), sizeof(float), width, stdout) == width &&
                feed(whole, token, position, NULL);
    }
    free(zeros);
    return sound && fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
