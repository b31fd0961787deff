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
    shadelm_free(NULL);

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
    shadelm_free(model);
}
