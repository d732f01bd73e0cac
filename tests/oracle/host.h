// What the programs that print llama.cpp's logits share: a model on the host, on one thread, that only reports errors.
// It also compiles with b9222, for `.ci/convert`.

#ifndef PLIMSOLL_ORACLE_HOST_H
#define PLIMSOLL_ORACLE_HOST_H

#include <llama.h>
#include <stdio.h>

enum { DECIMAL = 10 };

static inline void report(enum ggml_log_level level, const char *message, void *stream) {
    if (level == GGML_LOG_LEVEL_ERROR) {
        (void)fputs(message, stream);
    }
}

// Starts the library.
static inline struct llama_model_params host_params(void) {
    static ggml_backend_dev_t none[1];
    llama_log_set(report, stderr);
    llama_backend_init();
    struct llama_model_params on_host = llama_model_default_params();
    on_host.devices = none;
    on_host.n_gpu_layers = 0;
    return on_host;
}

// NULL if the file does not load.
static inline struct llama_model *load_on_host(const char *file) {
    return llama_model_load_from_file(file, host_params());
}

static inline struct llama_context_params plain_context(uint32_t tokens) {
    struct llama_context_params plain = llama_context_default_params();
    plain.n_ctx = tokens;
    plain.n_threads = plain.n_threads_batch = 1;
    plain.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    return plain;
}

// Writes one row of the last step's logits.
static inline bool write_row(struct llama_context *context, int row, FILE *out) {
    const size_t width = (size_t)llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    return fwrite(llama_get_logits_ith(context, row), sizeof(float), width, out) == width;
}

#endif
