// Writes llama.cpp's logits for each token of a sequence, in the layout of `plimsoll score --logits`.
// usage: logits MODEL OUT ID,ID,...
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

enum { CONTEXT = 1024 };

static void print_errors(enum ggml_log_level level, const char *text, void *stream) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stream);
}

static struct llama_context *open_on_host(const char *path) {
    static ggml_backend_dev_t none[1];
    struct llama_model_params loading = llama_model_default_params();
    loading.devices = none;
    struct llama_model *model = llama_model_load_from_file(path, loading);
    struct llama_context_params running = llama_context_default_params();
    running.n_ctx = CONTEXT;
    running.n_threads = running.n_threads_batch = 1;
    // Rounding the cache would hide small mistakes.
    running.type_k = running.type_v = GGML_TYPE_F32;
    running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    return model ? llama_init_from_model(model, running) : NULL;
}

int main(int count, char **arguments) {
    if (count != 4) return 2;
    llama_log_set(print_errors, stderr);
    llama_backend_init();
    struct llama_context *context = open_on_host(arguments[1]);
    FILE *out = fopen(arguments[2], "wb");
    if (!context || !out) return 1;
    size_t width = (size_t)llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    for (char *rest = arguments[3]; *rest; rest += *rest == ',') {
        llama_token token = (llama_token)strtol(rest, &rest, 10);
        if ((*rest && *rest != ',') || llama_decode(context, llama_batch_get_one(&token, 1))) return 1;
        if (fwrite(llama_get_logits_ith(context, -1), sizeof(float), width, out) != width) return 1;
    }
    return fclose(out) != 0;
}
