// Prints llama.cpp's logits for a model: one row of little-endian floats for each token.
//
// Usage: logits MODEL TOKEN...

#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

enum { CONTEXT = 512, STEP = 16, DECIMAL = 10 };

static void report(enum ggml_log_level level, const char *message, void *stream) {
    if (level == GGML_LOG_LEVEL_ERROR) {
        (void)fputs(message, stream);
    }
}

// Runs `count` tokens from position `first` on, and prints their rows.
static bool step(struct llama_context *context, char *const *tokens, int first, int count) {
    const size_t width = (size_t)llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int row = 0; row < count; row++) {
        batch.token[row] = (llama_token)strtol(tokens[first + row], NULL, DECIMAL);
        batch.pos[row] = first + row;
        batch.n_seq_id[row] = 1;
        *batch.seq_id[row] = 0;
        batch.logits[row] = 1;
    }
    bool sound = llama_decode(context, batch) == 0;
    for (int row = 0; sound && row < count; row++) {
        sound = fwrite(llama_get_logits_ith(context, row), sizeof(float), width, stdout) == width;
    }
    llama_batch_free(batch);
    return sound;
}

int main(int argc, char **argv) {
    const int count = argc - 2;
    if (count < 1 || count > CONTEXT) {
        (void)fputs("usage: logits MODEL TOKEN...\n", stderr);
        return EXIT_FAILURE;
    }
    llama_log_set(report, stderr);
    llama_backend_init();

    ggml_backend_dev_t none = NULL;
    struct llama_model_params on_host = llama_model_default_params();
    on_host.devices = &none;
    on_host.n_gpu_layers = 0;
    struct llama_context_params plain = llama_context_default_params();
    plain.n_ctx = CONTEXT;
    plain.n_threads = plain.n_threads_batch = 1;
    plain.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;

    struct llama_model *model = llama_model_load_from_file(argv[1], on_host);
    struct llama_context *context = model ? llama_init_from_model(model, plain) : NULL;
    bool sound = context != NULL;
    for (int first = 0; sound && first < count; first += STEP) {
        sound = step(context, argv + 2, first, count - first < STEP ? count - first : STEP);
    }
    return sound && fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
