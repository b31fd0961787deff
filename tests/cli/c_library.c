// Wrong use of the C library gives errors, and leaves the model as it was.
#include <shadelm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(truth) \
    if (!(truth)) exit((fprintf(stderr, "line %d: %s\n", __LINE__, shadelm_last_error()), 1))
#define REFUSED(failed, words) CHECK((failed) && strstr(shadelm_last_error(), words))

static int calls;

static bool stop_at_third(const ShadelmOutput *output, void *model) {
    CHECK(output->prompt == 0 && output->finish == SHADELM_FINISH_NONE && output->text[output->text_length] == 0);
    REFUSED(shadelm_forget(model, 0) < 0, "in another call");
    return ++calls < 3;
}

int main(void) {
    const char *name = "shape:stories260k";
    CHECK(!*shadelm_last_error());
    REFUSED(!shadelm_open(NULL, NULL), "`name` is null");
    REFUSED(!shadelm_open("\xff", NULL), "not UTF-8");
    REFUSED(!shadelm_open(name, &(ShadelmOptions){.math = "rough"}), "rough");
    REFUSED(!shadelm_open(name, &(ShadelmOptions){.device = "cpu", .batch = -1}), "a batch has");
    REFUSED(!shadelm_info(NULL), "`model` is null");
    REFUSED(!shadelm_open_adapted(name, "\xff", NULL), "`adapter` is not UTF-8");
    REFUSED(!shadelm_open_adapted(name, "tests/fixtures/lora", &(ShadelmOptions){.device = "cpu"}), "does not fit");
    REFUSED(!shadelm_open_with(name, NULL, (const char *[]){"cache", "q3", NULL}), "not `q3`");
    REFUSED(!shadelm_open_with(name, NULL, (const char *[]){"cache", NULL}), "`cache` is null");
    REFUSED(!shadelm_open_with(name, NULL, (const char *[]){"embeddings", "1", NULL}), "true or false");
    REFUSED(!shadelm_open_with(name, NULL, (const char *[]){"cache", "q8", "colour", "red", NULL}), "`colour`");
    REFUSED(shadelm_embedding_size(NULL) < 0, "`model` is null");
    shadelm_free(NULL);

    // Programs that were compiled with the header of 0.2.0 have these sizes built in.
    if (sizeof(void *) == 8) {
        CHECK(sizeof(ShadelmOptions) == 64 && sizeof(ShadelmSettings) == 40 && sizeof(ShadelmInfo) == 72);
        CHECK(sizeof(ShadelmTokens) == 16 && sizeof(ShadelmFeed) == 32 && sizeof(ShadelmOutput) == 40);
    }

    ShadelmModel *model = shadelm_open(name, &(ShadelmOptions){.device = "cpu", .weights = "q8", .context = 32, .batch = 2});
    CHECK(model);
    const ShadelmInfo *info = shadelm_info(model);
    CHECK(info->vocab == 512 && info->context == 32 && info->batch == 2 && !strncmp(info->device, "CPU", 3));

    uint32_t ids[4] = {0, 0, 0, 999}, first, again;
    CHECK(shadelm_tokenize(model, "hello", false, NULL, 0) >= 5);
    CHECK(shadelm_tokenize(model, "hello", false, ids, 3) >= 5 && ids[2] != 0 && ids[3] == 999);
    REFUSED(shadelm_tokenize(model, "hello", false, NULL, 3) < 0, "`ids` is null");
    REFUSED(shadelm_tokenize(model, NULL, false, ids, 3) < 0, "`text` is null");

    ShadelmFeed feed = {1, 0, {ids, 3}};
    CHECK(shadelm_forward(model, &feed, 1, NULL, &first) == 0);
    REFUSED(shadelm_forward(NULL, &feed, 1, NULL, NULL) < 0, "`model` is null");
    REFUSED(shadelm_forward(model, NULL, 1, NULL, NULL) < 0, "`feeds` is null");
    REFUSED(shadelm_forward(model, &feed, 0, NULL, NULL) < 0, "1 to 2 feeds");
    REFUSED(shadelm_forward(model, &feed, 3, NULL, NULL) < 0, "1 to 2 feeds");
    REFUSED(shadelm_forward(model, &(ShadelmFeed){2, 0, {ids, 1}}, 1, NULL, NULL) < 0, "no sequence 2");
    REFUSED(shadelm_forward(model, &(ShadelmFeed){1, 4, {ids, 1}}, 1, NULL, NULL) < 0, "position 4");
    REFUSED(shadelm_forward(model, &(ShadelmFeed){1, 0, {ids, 4}}, 1, NULL, NULL) < 0, "token id 999");
    REFUSED(shadelm_forward(model, &(ShadelmFeed){1, 0, {ids, -1}}, 1, NULL, NULL) < 0, "1 to 32 ids");
    REFUSED(shadelm_forward(model, &(ShadelmFeed){1, 0, {NULL, 1}}, 1, NULL, NULL) < 0, "`ids` is null");

    ShadelmTokens prompts[2] = {{ids, 3}, {ids, 4}};
    REFUSED(shadelm_generate(model, prompts, 1, NULL, NULL, NULL) < 0, "`callback` is null");
    REFUSED(shadelm_generate(model, prompts, 2, NULL, stop_at_third, model) < 0, "prompt 1: token id 999");
    REFUSED(shadelm_generate(model, prompts, 1, &(ShadelmSettings){.top_p = 2}, stop_at_third, model) < 0, "top-p");
    CHECK(shadelm_generate(model, prompts, 1, &(ShadelmSettings){.ignore_eos = true}, stop_at_third, model) == 0 && calls == 3);

    CHECK(shadelm_forward(model, &(ShadelmFeed){1, 2, {ids + 2, 1}}, 1, NULL, &again) == 0 && again == first);

    float vectors[2 * 64] = {0};
    const char *texts[] = {"a", "a text of more than eight bytes", NULL};
    CHECK(shadelm_embedding_size(model) == 0);
    REFUSED(shadelm_embed(model, texts, 1, false, vectors) < 0, "no embeddings");
    shadelm_free(model);

    model = shadelm_open_with(name, &(ShadelmOptions){.device = "cpu", .context = 8}, (const char *[]){"embeddings", "true", NULL});
    CHECK(shadelm_embedding_size(model) == 64);
    REFUSED(shadelm_embed(model, texts, 2, false, vectors) < 0, "text 2: the text has");
    REFUSED(shadelm_embed(model, texts, 3, true, vectors) < 0, "`texts[2]` is null");
    REFUSED(shadelm_embed(model, texts, -1, true, vectors) < 0, "texts, not");
    REFUSED(shadelm_embed(model, texts, 1, true, NULL) < 0, "`vectors` is null");
    REFUSED(shadelm_forward(model, &(ShadelmFeed){0, 0, {ids, 1}}, 1, NULL, NULL) < 0, "gives embeddings");
    CHECK(vectors[0] == 0 && shadelm_embed(model, texts, 2, true, vectors) == 0 && vectors[0] != 0 && vectors[127] != 0);
    shadelm_free(model);

    // Each type of cache rounds in its own way.
    float logits[2][512];
    for (int i = 0; i < 2; i++) {
        model = shadelm_open_with(name, &(ShadelmOptions){.device = "cpu"}, (const char *[]){"cache", i ? "Q8" : "f32", NULL});
        CHECK(shadelm_forward(model, &(ShadelmFeed){0, 0, {ids, 3}}, 1, logits[i], NULL) == 0);
        shadelm_free(model);
    }
    float difference = logits[0][0] - logits[1][0];
    CHECK(difference != 0 && difference * difference < 0.01f);
}
