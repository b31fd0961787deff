// usage: c_embed MODEL TEXT...   Prints each text's embedding as a JSON array.
#include <shadelm.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, const char **argv) {
    ShadelmModel *model = shadelm_open(argv[1], &(ShadelmOptions){.device = "cpu", .math = "exact"});
    if (!model) return fputs(shadelm_last_error(), stderr), 1;
    size_t count = argc - 2, size = shadelm_embedding_size(model);
    float *vectors = calloc(count * size, sizeof(float));
    if (shadelm_embed(model, argv + 2, count, true, vectors) < 0) return fputs(shadelm_last_error(), stderr), 1;
    for (size_t i = 0; i < count * size; i++) printf("%c%.9f%s", i % size ? ',' : '[', vectors[i], (i + 1) % size ? "" : "]\n");
    free(vectors);
    shadelm_free(model);
}
