/* The self-test that a GPU must pass before it computes with a model: every kernel that the model needs, at
 * the model's own types and shapes, against the CPU. */
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "kernels/self_test/fast_paths.h"
#include "runtime/model.h"
#include "runtime/self_test/expert_copy.h"

/* A matrix is tested with fewer rows if it would take more than this part of the free VRAM. */
enum { MATRIX_VRAM_SHARE = 4 };

/* One layer's need of one check. Most layers need the same ones. */
typedef struct {
    KernelCheck check;
    uint64_t id; /* equal for equal checks */
    int layer;
} Need;

typedef struct {
    Need *needs; /* NULL while they are only being counted */
    size_t count;
} NeedList;

static void add_need(const offload_model *model, NeedList *list, int layer, KernelCheck check) {
    bool is_product = check.kind == CHECK_GEMV || check.kind == CHECK_GEMM;
    bool is_expert = is_product && check.product.listed;
    if (gpu_missing_kernel(model->network, model->gpu, layer) ||
        (is_expert && model->network->experts_on_cpu))
        return;
    if (list->needs) {
        ShapeText shape = check_shape_text(&check);
        uint64_t id = XXH3_64bits_withSeed(shape.text, strlen(shape.text), check.kind);
        list->needs[list->count] = (Need){.check = check, .id = id, .layer = layer};
    }
    list->count++;
}

static Matrix resident_shape(const Resident *resident) {
    const Matrix *matrix = resident->matrix;
    Matrix shape = {.type = matrix->type, .rows = matrix->rows, .columns = matrix->columns};
    if (!resident->derive)
        shape.scaling = resident->stored.scaling;
    return shape;
}

/* Layers that are on the CPU for lack of VRAM count too: they may take the place of one that fails. */
static void list_needs(const offload_model *model, NeedList *list) {
    const Network *network = model->network;
    list->count = 0;
    for (int layer = -1; layer < (int)network->layer_count; layer++)
        add_need(model, list, layer,
                 (KernelCheck){CHECK_ROWS, .rows = {.runs = 2, .size = round_up(network->stream_width, 2)}});
    for (const Resident *resident = network->residents; resident; resident = resident->next)
        for (CheckKind kind = CHECK_GEMV; resident->matrix && kind <= CHECK_GEMM; kind++)
            add_need(model, list, resident->layer,
                     (KernelCheck){kind, .product = {.weights = resident_shape(resident)}});
    for (const KernelUse *use = network->kernel_uses; use; use = use->next)
        add_need(model, list, use->layer, use->check);
}

static int compare_needs(const void *a, const void *b) {
    const Need *first = a;
    const Need *second = b;
    if (first->check.kind != second->check.kind)
        return first->check.kind < second->check.kind ? -1 : 1;
    if (first->id != second->id)
        return first->id < second->id ? -1 : 1;
    return 0;
}

/* Equal checks end up next to each other. */
static Status make_need_list(const offload_model *model, NeedList *list) {
    *list = (NeedList){0};
    list_needs(model, list);
    list->needs = calloc(list->count + 1, sizeof *list->needs);
    if (!list->needs)
        return FAIL_NO_MEMORY();
    list_needs(model, list);
    qsort(list->needs, list->count, sizeof *list->needs, compare_needs);
    return STATUS_OK;
}

/* Returns a hash of the model and of all its checks, under which the result is recorded. */
static uint64_t subject_of(const offload_model *model, const NeedList *list) {
    uint64_t subject = model->fingerprint;
    for (size_t i = 0; i < list->count; i++)
        subject = XXH3_64bits_withSeed(&list->needs[i].id, sizeof(uint64_t), subject);
    return subject;
}

/* Cuts the matrix's rows until it fits in its share of the free VRAM. */
static void fit_matrix(const offload_model *model, Matrix *matrix) {
    if (matrix->rows == 0)
        return;
    uint64_t room = model->free_vram / MATRIX_VRAM_SHARE;
    matrix->scaling.skipped_rows = 0;
    matrix->rows = min_u64(matrix->rows, max_u64(room / divide_up(matrix_bytes(matrix), matrix->rows), 1));
}

static KernelCheck fitted_check(const offload_model *model, const Need *need) {
    KernelCheck check = need->check;
    if (check.kind == CHECK_GEMV || check.kind == CHECK_GEMM) {
        fit_matrix(model, &check.product.weights);
        check.product.gate.rows = min_u64(check.product.gate.rows, check.product.weights.rows);
        check.product.gate.scaling.skipped_rows = 0;
    }
    return check;
}

static DevicePair devices_of(const offload_model *model) {
    return (DevicePair){.cpu = model->device, .gpu = model->gpu};
}

/* Under "auto" this is a note, and the test goes on. A GPU that was named is refused. */
static Status report_mismatch(offload_model *model, const char *kernel, const char *shape,
                              const Difference *difference) {
    error_set("GPU %u failed its self-test in %s (%s): %s", model->gpu->card.number, kernel, shape,
              difference->text);
    if (!model->automatic)
        return STATUS_IO;
    report_note("%s; what needs it runs on the CPU", error_message());
    model->gpu_fallback = "self-test";
    if (!model->failed_kernel)
        model->failed_kernel = kernel;
    return STATUS_OK;
}

static Status test_kernels(offload_model *model, const NeedList *list, const Observer *observer) {
    Placement *placements = model->network->placements;
    bool wrong = false;
    bool kind_reported[CHECK_KINDS] = {0};
    for (size_t i = 0; i < list->count; i++) {
        const Need *need = &list->needs[i];
        const char *kernel = check_kind_name(need->check.kind);
        if (i == 0 || need->id != list->needs[i - 1].id) {
            Difference difference;
            TRY(observer_check(observer));
            KernelCheck check = fitted_check(model, need);
            TRY(check_run(devices_of(model), &check, &difference));
            wrong = difference.text[0] != '\0';
            /* A broken kernel fails at every shape, and one line says enough. */
            if (wrong && !kind_reported[need->check.kind])
                TRY(report_mismatch(model, kernel, check_shape_text(&need->check).text, &difference));
            if (wrong)
                kind_reported[need->check.kind] = true;
        }
        if (wrong)
            placements[need->layer + 1].failed_kernel = kernel;
    }
    return STATUS_OK;
}

/* The plain kernels do the same work, so a mismatch costs only speed, and refuses not even a named GPU. */
static Status test_fast_path(offload_model *model, const NeedList *list, FastPath path,
                             const Observer *observer) {
    for (size_t i = 0; i < list->count; i++) {
        KernelCheck check = fitted_check(model, &list->needs[i]);
        if ((i > 0 && list->needs[i].id == list->needs[i - 1].id) || !fast_path_concerns(path, &check))
            continue;
        Difference difference;
        TRY(observer_check(observer));
        TRY(fast_path_check(devices_of(model), path, &check, &difference));
        if (difference.text[0] == '\0')
            continue;
        report_note("GPU %u failed its self-test in %s (%s): %s; using its plain kernels",
                    model->gpu->card.number, fast_path_name(path), check_shape_text(&check).text,
                    difference.text);
        if (!model->failed_kernel)
            model->failed_kernel = fast_path_name(path);
        return STATUS_OK;
    }
    model->gpu->fast_paths[path] = true;
    return STATUS_OK;
}

/* The fast paths are built on the plain kernels, so they are not tried unless all of those are right. */
static Status test_fast_paths(offload_model *model, const NeedList *list, const Observer *observer) {
    if (model->failed_kernel)
        return STATUS_OK;
    for (FastPath path = 0; path < FAST_PATH_COUNT; path++)
        if (fast_path_has_its_base(model->gpu, path))
            TRY(test_fast_path(model, list, path, observer));
    return STATUS_OK;
}

static Status test_copies(offload_model *model) {
    if (model->layout.class_count == 0 || model->network->experts_on_cpu)
        return STATUS_OK;
    Difference difference;
    TRY(check_expert_copy(model->gpu, &model->layout, model->queue, &difference));
    model->copies_failed = difference.text[0] != '\0';
    if (!model->copies_failed)
        return STATUS_OK;
    return report_mismatch(model, EXPERT_COPY_NAME, "from the disk to VRAM and back", &difference);
}

Status model_heed_crash(offload_model *model, const TestRecord *record, const GpuCard *card) {
    if (record->earlier != TEST_CRASHED || !model->automatic)
        return STATUS_OK;
    model->gpu_fallback = "crash";
    return FAIL(STATUS_IO,
                "the last self-test of GPU %u crashed or never ended; --device cuda tests it again",
                card->number);
}

static Status test_unless_passed(offload_model *model, const NeedList *list, const Observer *observer) {
    TestRecord record = test_record_open(&model->gpu->card, subject_of(model, list));
    Status status = model_heed_crash(model, &record, &model->gpu->card);
    if (status == STATUS_OK && record.earlier != TEST_PASSED) {
        test_record_begin(&record);
        status = test_kernels(model, list, observer);
        if (status == STATUS_OK)
            status = test_fast_paths(model, list, observer);
        if (status == STATUS_OK)
            status = test_copies(model);
    }
    for (FastPath path = 0; record.earlier == TEST_PASSED && path < FAST_PATH_COUNT; path++)
        model->gpu->fast_paths[path] = true;
    test_record_close(&record, status == STATUS_OK && !model->failed_kernel);
    return status;
}

Status model_test_gpu(offload_model *model, const Observer *observer) {
    if (!model->gpu)
        return STATUS_OK;
    NeedList list;
    TRY(make_need_list(model, &list));
    Status status = test_unless_passed(model, &list, observer);
    free(list.needs);
    /* The test's inputs must not stay in the heap, since the arena is about to take the rest of the budget.
     */
    malloc_trim(0);
    if (status == STATUS_CANCELLED || (status == STATUS_OK && !model->failed_kernel))
        return status;
    if (status != STATUS_OK) {
        if (!model->gpu_fallback)
            model->gpu_fallback = "error";
        TRY(model_reject_gpu(model, status));
    }
    return model_plan_memories(model, model->gpu_plan.budget);
}
