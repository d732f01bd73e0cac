// What needs llama.cpp 1.0: its batches, and MTP blocks.

#ifndef PLIMSOLL_ORACLE_BATCH_H
#define PLIMSOLL_ORACLE_BATCH_H

#include <stdlib.h>

#include "host.h"

// As `load_on_host`, with the file's MTP block.
static inline struct llama_model *load_with_mtp(const char *file) {
    struct llama_model_params params = host_params();
    params.load_mtp = true;
    return llama_model_load_from_file(file, params);
}

// Adds a token of sequence 0 whose logits are wanted. Gives its index in the batch, or a negative number.
static inline int32_t add_token(struct llama_batch_ext *batch, const char *token, llama_pos position) {
    const int32_t index = llama_batch_ext_add_token(batch, 0, (llama_token)strtol(token, NULL, DECIMAL));
    const bool sound = index >= 0 && llama_batch_ext_set_pos(batch, index, &position) &&
                       llama_batch_ext_set_output_logits(batch, index, true);
    return sound ? index : -1;
}

#endif
