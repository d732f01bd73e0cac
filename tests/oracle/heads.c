// Prints the logits of a draft head as llama.cpp computes them: Gemma 4's assistant, EAGLE-3 or DFlash.
//
// For each token but the first, the target has read those before it, and the head drafts three tokens to follow it.
// That makes three rows of floats.
//
// Usage: heads TARGET HEAD TOKEN...

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "batch.h"

enum { CONTEXT = 512, DRAFTED = 3, MOST_FEATURES = 4096, NAME = 64 };

struct pair {
    struct llama_context *target;
    struct llama_context *head;
    // What the head reads of the target's last token.
    float features[MOST_FEATURES];
    size_t width;
};

// Runs `count` tokens from `position` on, all with logits. A negative token is none, and `row` may be NULL.
static bool process(struct llama_context *context, enum llama_process_type type, const llama_token *tokens, int count,
                    llama_pos position, const float *row, size_t width) {
    const struct llama_embd values = {row, 1, width};
    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    bool sound = batch != NULL;
    for (int index = 0; sound && index < count; index++, position++) {
        if (tokens[index] < 0) {
            sound = llama_batch_ext_add_embd(batch, 0, values) == index;
        } else {
            sound = llama_batch_ext_add_token(batch, 0, tokens[index]) == index &&
                    (!row || llama_batch_ext_set_embd_state(batch, index, values) ||
                     llama_batch_ext_set_embd_token(batch, index, values));
        }
        const llama_pos axes[] = {position, position, position, 0};
        const bool has_output = tokens[index] >= 0 || type == LLAMA_PROCESS_TYPE_ENCODE;
        sound = sound && llama_batch_ext_set_pos(batch, index, axes) &&
                llama_batch_ext_set_output_logits(batch, index, has_output);
    }
    sound = sound && llama_process(context, type, batch) == 0;
    llama_batch_ext_free(batch);
    return sound;
}

static bool states(const struct llama_model *model, const char *key, const char *value) {
    char text[NAME];
    return llama_model_meta_val_str(model, key, text, sizeof text) >= 0 && strcmp(text, value) == 0;
}

static bool append(struct pair *pair, const float *row, size_t width) {
    if (!row || pair->width + width > MOST_FEATURES) {
        return false;
    }
    for (size_t index = 0; index < width; index++) {
        pair->features[pair->width++] = row[index];
    }
    return true;
}

// A head that names no layers reads the final hidden state.
static bool read_target(struct pair *pair, llama_token token, llama_pos position) {
    const struct llama_model *target = llama_get_model(pair->target);
    const struct llama_model *head = llama_get_model(pair->head);
    const int32_t last = llama_model_n_layer(target);
    const uint32_t count = llama_model_target_layer_ids_n(head);
    const int32_t *layers = count > 0 ? llama_model_target_layer_ids(head) : &last;
    const int32_t *end = layers + (count > 0 ? count : 1);
    for (const int32_t *layer = layers; position == 0 && layer < end; layer++) {
        if (*layer == last) {
            llama_set_embeddings_nextn(pair->target, true, false);
        } else {
            llama_set_embeddings_layer_inp(pair->target, (uint32_t)*layer, true);
        }
    }
    bool sound = process(pair->target, LLAMA_PROCESS_TYPE_DECODE, &token, 1, position, NULL, 0);
    pair->width = 0;
    for (const int32_t *layer = layers; sound && layer < end; layer++) {
        const float *row = *layer == last ? llama_get_embeddings_nextn(pair->target)
                                          : llama_get_embeddings_layer_inp(pair->target, (uint32_t)*layer);
        sound = append(pair, row, (size_t)llama_model_n_embd(target));
    }
    return sound;
}

static llama_token likeliest(struct llama_context *context) {
    const float *logits = llama_get_logits_ith(context, 0);
    llama_token best = 0;
    for (llama_token token = 1; token < llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context))); token++) {
        best = logits[token] > logits[best] ? token : best;
    }
    return best;
}

// Drafts a token at a time, feeding the head's state back. `stride` is what each adds to the position.
static bool chain(struct pair *pair, llama_token token, llama_pos position, llama_pos stride) {
    bool sound = true;
    for (int drafted = 0; sound && drafted < DRAFTED; drafted++, position += stride) {
        const size_t width = pair->width;
        sound = process(pair->head, LLAMA_PROCESS_TYPE_DECODE, &token, 1, position, pair->features, width) &&
                write_row(pair->head, 0, stdout);
        pair->width = 0;
        sound = sound && append(pair, llama_get_embeddings_nextn_ith(pair->head, 0), width);
        token = sound ? likeliest(pair->head) : token;
    }
    return sound;
}

static bool draft_eagle3(struct pair *pair, llama_token token, llama_pos position) {
    const llama_token none = -1;
    const bool is_fused =
        process(pair->head, LLAMA_PROCESS_TYPE_ENCODE, &none, 1, position - 1, pair->features, pair->width);
    const size_t width = (size_t)llama_model_n_embd(llama_get_model(pair->head));
    pair->width = 0;
    return is_fused && append(pair, llama_get_embeddings_nextn(pair->head), width) &&
           chain(pair, token, position - 1, 1) && llama_memory_seq_rm(llama_get_memory(pair->head), 0, position, -1);
}

static bool draft_dflash(struct pair *pair, llama_token token, llama_pos position) {
    const llama_token none = -1;
    const llama_token mask = llama_vocab_mask(llama_model_get_vocab(llama_get_model(pair->head)));
    const llama_token block[1 + DRAFTED] = {token, mask, mask, mask};
    bool sound = process(pair->head, LLAMA_PROCESS_TYPE_DECODE, &none, 1, position - 1, pair->features, pair->width) &&
                 process(pair->head, LLAMA_PROCESS_TYPE_DECODE, block, 1 + DRAFTED, position, NULL, 0);
    for (int row = 1; sound && row <= DRAFTED; row++) {
        sound = write_row(pair->head, row, stdout);
    }
    return sound && llama_memory_seq_rm(llama_get_memory(pair->head), 0, position, -1);
}

int main(int argc, char **argv) {
    if (argc < 4 || argc > CONTEXT) {
        (void)fputs("usage: heads TARGET HEAD TOKEN...\n", stderr);
        return EXIT_FAILURE;
    }
    struct llama_model *target = load_with_mtp(argv[1]);
    struct llama_model *head = load_with_mtp(argv[2]);
    if (!target || !head) {
        return EXIT_FAILURE;
    }
    const bool is_eagle3 = states(head, "general.architecture", "eagle3");
    const bool is_dflash = states(head, "general.architecture", "dflash");
    static struct pair pair;
    struct llama_context_params plain = plain_context(CONTEXT);
    pair.target = llama_init_from_model(target, plain);
    plain.ctx_other = pair.target;
    plain.ctx_type = is_eagle3 || is_dflash ? plain.ctx_type : LLAMA_CONTEXT_TYPE_MTP;
    pair.head = pair.target ? llama_init_from_model(head, plain) : NULL;
    if (!pair.head) {
        return EXIT_FAILURE;
    }
    if (is_dflash) {
        llama_set_causal_attn(pair.head, states(head, "dflash.attention.causal", "true"));
    } else {
        llama_set_embeddings_nextn(pair.head, true, true);
    }

    bool sound = true;
    for (llama_pos position = 1; sound && position < argc - 3; position++) {
        const llama_token before = (llama_token)strtol(argv[2 + position], NULL, DECIMAL);
        const llama_token token = (llama_token)strtol(argv[3 + position], NULL, DECIMAL);
        sound = read_target(&pair, before, position - 1) && (is_eagle3   ? draft_eagle3(&pair, token, position)
                                                             : is_dflash ? draft_dflash(&pair, token, position)
                                                                         : chain(&pair, token, position, 0));
    }
    return sound && fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
