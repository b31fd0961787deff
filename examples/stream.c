// cc examples/stream.c -Iinclude -Ltarget/release -lshadelm -Wl,-rpath,target/release -o stream
#include <shadelm.h>
#include <stdio.h>

static bool show(const ShadelmOutput *output, void *file) {
    return fwrite(output->text, 1, output->text_length, file) == output->text_length && fflush(file) == 0;
}

static int answer(ShadelmModel *model, const char *text) {
    uint32_t ids[1024];
    ptrdiff_t count = shadelm_tokenize(model, text, false, ids, 1024);
    if (count < 0) return -1;
    ShadelmTokens prompt = {ids, count < 1024 ? count : 1024};
    ShadelmSettings greedy = {.max_tokens = 40};
    return shadelm_generate(model, &prompt, 1, &greedy, show, stdout);
}

int main(int argc, char **argv) {
    if (argc != 3) return fputs("usage: stream MODEL TEXT\n", stderr), 2;
    ShadelmModel *model = shadelm_open(argv[1], NULL);
    bool failed = !model || answer(model, argv[2]) < 0;
    if (failed) fprintf(stderr, "error: %s\n", shadelm_last_error());
    shadelm_free(model);
    return failed;
}
