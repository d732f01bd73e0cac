// Has llama.cpp quantize a model, or with type 0 decode one to F32.
//
// Usage: quantize MODEL OUTPUT FILE_TYPE
//
// The type is a number of `llama_ftype`. Every matrix gets it, and so does the embedding.

#include <stdlib.h>

#include "host.h"

int main(int argc, char **argv) {
    if (argc != 4) {
        (void)fputs("usage: quantize MODEL OUTPUT FILE_TYPE\n", stderr);
        return EXIT_FAILURE;
    }
    llama_log_set(report, stderr);
    llama_backend_init();
    llama_model_quantize_params wanted = llama_model_quantize_default_params();
    wanted.nthread = 1;
    wanted.ftype = (enum llama_ftype)strtol(argv[3], NULL, DECIMAL);
    wanted.pure = wanted.allow_requantize = true;
    return llama_model_quantize(argv[1], argv[2], &wanted) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
