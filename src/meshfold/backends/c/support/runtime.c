// meshfold_runtime.h on POSIX threads, a thread to an engine.
//
// It is as unforgiving as the header allows, so that sanitizers find what a chip would: every buffer is an
// allocation of its own and starts as NaN, a transfer happens only when it is awaited, and every queue and
// semaphore has its own lock.
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "meshfold_numbers.h"
#include "meshfold_runtime.h"

enum { STACK_BYTES = 256 * 1024, POISON = 0xff };

typedef struct { pthread_mutex_t lock; pthread_cond_t changed; } monitor;

// An engine's place at one end of a queue, in slots since the start. The places at an end form a list.
typedef struct place { int64_t passed; struct place *next; } place;

typedef struct { monitor guard; char *bytes; place *backs, *fronts; } ring;
typedef struct { monitor guard; int64_t count; } counter;
typedef struct { ring *rings; counter *semaphores; } instance;

typedef struct {
    char *target;
    const char *source;
    int64_t rows, bytes, target_pitch, source_pitch;
    mf_function function;
    mf_type type;
} transfer;

typedef struct { transfer *items; size_t count, room; } backlog;

struct mf_engine {
    mf_run *run;
    const mf_kind *kind;
    mf_position at;
    place *backs, *fronts;
    backlog started[MF_SENDS + 1];
    pthread_t thread;
    mf_engine *next;
};

struct mf_run {
    const mf_program *program;
    const mf_tensor *tensors;
    instance *instances[MF_MOST_LEVELS];
    mf_engine *engines;
    monitor atomics;
};

static _Noreturn void fail(const char *message) {
    fprintf(stderr, "meshfold runtime: %s\n", message);
    _Exit(3);
}

static void require(bool holds, const char *otherwise) {
    if (!holds) fail(otherwise);
}

static void *zeroed(int count, size_t size) {
    void *memory = calloc(count ? (size_t)count : 1, size ? size : 1);
    require(memory, "out of memory");
    return memory;
}

// ---- Monitors ----

static void create(monitor *guard) {
    require(!pthread_mutex_init(&guard->lock, NULL) && !pthread_cond_init(&guard->changed, NULL), "out of locks");
}

static void destroy(monitor *guard) {
    pthread_cond_destroy(&guard->changed);
    pthread_mutex_destroy(&guard->lock);
}

static void advance(monitor *guard, int64_t *value, int64_t count) {
    pthread_mutex_lock(&guard->lock);
    *value += count;
    pthread_cond_broadcast(&guard->changed);
    pthread_mutex_unlock(&guard->lock);
}

// ---- Instances, numbered in row order within their parent ----

static int instance_count(const mf_program *program, int level) {
    const mf_level array = program->levels[level];
    return array.columns * array.rows * (level ? instance_count(program, level - 1) : 1);
}

static mf_position position_of(const mf_program *program, int level, int number) {
    mf_position at = {{0}, {0}};
    for (; level; --level) {
        const mf_level array = program->levels[level];
        at.x[level] = number % array.columns;
        at.y[level] = number / array.columns % array.rows;
        number /= array.columns * array.rows;
    }
    return at;
}

static instance *instance_at(const mf_run *run, int level, const mf_position *at) {
    int number = 0;
    for (int outer = 1; outer <= level; ++outer) {
        const mf_level array = run->program->levels[outer];
        number = (number * array.rows + at->y[outer]) * array.columns + at->x[outer];
    }
    return &run->instances[level][number];
}

static void furnish(const mf_program *program, int level, instance *site) {
    if (site->rings) return;
    site->rings = zeroed(program->buffer_count, sizeof(ring));
    site->semaphores = zeroed(program->semaphore_count, sizeof(counter));
    for (int s = 0; s < program->semaphore_count; ++s) create(&site->semaphores[s].guard);
    for (int b = 0; b < program->buffer_count; ++b) {
        const mf_buffer *buffer = &program->buffers[b];
        if (buffer->level != level) continue;
        create(&site->rings[b].guard);
        site->rings[b].bytes = zeroed(buffer->slots, buffer->slot_bytes);
        memset(site->rings[b].bytes, POISON, (size_t)buffer->slots * buffer->slot_bytes);
    }
}

static void vacate(const mf_program *program, instance *site) {
    if (!site->rings) return;
    for (int s = 0; s < program->semaphore_count; ++s) destroy(&site->semaphores[s].guard);
    for (int b = 0; b < program->buffer_count; ++b) {
        if (site->rings[b].bytes) destroy(&site->rings[b].guard);
        free(site->rings[b].bytes);
    }
    free(site->rings);
    free(site->semaphores);
}

// ---- Buffers and queues ----

static ring *ring_of(const mf_engine *self, int buffer) {
    return &instance_at(self->run, self->run->program->buffers[buffer].level, &self->at)->rings[buffer];
}

static void *slot(const mf_engine *self, int buffer, int64_t number) {
    const mf_buffer *declared = &self->run->program->buffers[buffer];
    return ring_of(self, buffer)->bytes + (size_t)(number % declared->slots) * declared->slot_bytes;
}

static int64_t slowest(const place *places) {
    int64_t passed = places ? places->passed : 0;
    for (; places; places = places->next) passed = least(passed, places->passed);
    return passed;
}

static void follow(ring *queue, const place *others, int64_t passed) {
    pthread_mutex_lock(&queue->guard.lock);
    while (slowest(others) < passed) pthread_cond_wait(&queue->guard.changed, &queue->guard.lock);
    pthread_mutex_unlock(&queue->guard.lock);
}

void *mf_scratch(mf_engine *self, int buffer) { return slot(self, buffer, 0); }

void *mf_back(mf_engine *self, int queue, int64_t offset) {
    return slot(self, queue, self->backs[queue].passed + offset);
}

void *mf_front(mf_engine *self, int queue, int64_t offset) {
    return slot(self, queue, self->fronts[queue].passed + offset);
}

void mf_reserve(mf_engine *self, int queue, int64_t count) {
    ring *own = ring_of(self, queue);
    follow(own, own->fronts, self->backs[queue].passed + count - self->run->program->buffers[queue].slots);
}

void mf_wait(mf_engine *self, int queue, int64_t count) {
    ring *own = ring_of(self, queue);
    follow(own, own->backs, self->fronts[queue].passed + count);
}

void mf_push(mf_engine *self, int queue, int64_t count) {
    advance(&ring_of(self, queue)->guard, &self->backs[queue].passed, count);
}

void mf_pop(mf_engine *self, int queue, int64_t count) {
    advance(&ring_of(self, queue)->guard, &self->fronts[queue].passed, count);
}

// ---- DMA ----

static void start(mf_engine *self, mf_transfers kind, transfer item) {
    backlog *started = &self->started[kind];
    if (started->count == started->room) {
        started->room = 2 * started->room + 8;
        started->items = realloc(started->items, started->room * sizeof item);
        require(started->items, "out of memory");
    }
    started->items[started->count++] = item;
}

static void start_copy(mf_engine *self, mf_transfers kind, char *near, char *far, mf_rows rows) {
    const transfer inward = {near, far, rows.count, rows.bytes, rows.near_pitch, rows.far_pitch, .function = MF_COPY};
    const transfer outward = {far, near, rows.count, rows.bytes, rows.far_pitch, rows.near_pitch, .function = MF_COPY};
    start(self, kind, kind == MF_READS ? inward : outward);
}

static char *within(const mf_engine *self, int tensor, int64_t offset, mf_rows rows) {
    const mf_tensor whole = self->run->tensors[tensor];
    const int64_t last = offset + (rows.count - 1) * rows.far_pitch;
    require(least(offset, last) >= 0 && most(offset, last) + rows.bytes <= (int64_t)mf_bytes_of(whole),
            "a transfer reaches outside its tensor");
    return (char *)whole.data + offset;
}

void mf_copy_in(mf_engine *self, void *near, void *far, mf_rows rows) { start_copy(self, MF_READS, near, far, rows); }
void mf_copy_out(mf_engine *self, void *near, void *far, mf_rows rows) { start_copy(self, MF_WRITES, near, far, rows); }

void mf_read(mf_engine *self, void *near, int tensor, int64_t offset, mf_rows rows) {
    start_copy(self, MF_READS, near, within(self, tensor, offset, rows), rows);
}

void mf_write(mf_engine *self, void *near, int tensor, int64_t offset, mf_rows rows) {
    start_copy(self, MF_WRITES, near, within(self, tensor, offset, rows), rows);
}

void mf_combine(mf_engine *self, void *near, int tensor, int64_t offset, mf_rows rows, mf_function function) {
    char *far = within(self, tensor, offset, rows);
    const mf_type type = self->run->tensors[tensor].type;
    const transfer item = {far, near, rows.count, rows.bytes, rows.far_pitch, rows.near_pitch, function, type};
    start(self, MF_WRITES, item);
}

static float on_floats(mf_function function, float a, float b) {
    return function == MF_ADD ? a + b : function == MF_MAX ? mf_max(a, b) : mf_min(a, b);
}

static int64_t on_integers(mf_function function, int64_t a, int64_t b) {
    return function == MF_ADD ? mf_add(a, b) : function == MF_MAX ? most(a, b) : least(a, b);
}

#define EACH(element, result) \
    for (size_t i = 0; i < bytes / sizeof(element); ++i) { \
        const element a = ((const element *)target)[i], b = ((const element *)source)[i]; \
        ((element *)target)[i] = (element)(result); \
    } \
    break

static void combine(void *target, const void *source, size_t bytes, mf_function function, mf_type type) {
    switch (type) {
    case MF_F32: EACH(float, on_floats(function, a, b));
    case MF_F16: EACH(mf_f16, mf_to_f16(on_floats(function, mf_from_f16(a), mf_from_f16(b))));
    case MF_BF16: EACH(mf_bf16, mf_to_bf16(on_floats(function, mf_from_bf16(a), mf_from_bf16(b))));
    case MF_FP8: EACH(mf_fp8, mf_to_fp8(on_floats(function, mf_from_fp8(a), mf_from_fp8(b))));
    case MF_I8: EACH(int8_t, on_integers(function, a, b));
    case MF_I16: EACH(int16_t, on_integers(function, a, b));
    case MF_I32: EACH(int32_t, on_integers(function, a, b));
    case MF_I64: EACH(int64_t, on_integers(function, a, b));
    case MF_U8: EACH(uint8_t, on_integers(function, a, b));
    case MF_BOOL: EACH(uint8_t, on_integers(function, a, b) != 0);
    }
}

static void carry_out(transfer item) {
    for (int64_t row = 0; row < item.rows; ++row) {
        char *target = item.target + row * item.target_pitch;
        const char *source = item.source + row * item.source_pitch;
        if (item.function == MF_COPY) memcpy(target, source, (size_t)item.bytes);
        else combine(target, source, (size_t)item.bytes, item.function, item.type);
    }
}

void mf_await(mf_engine *self, mf_transfers transfers) {
    backlog *started = &self->started[transfers];
    for (size_t number = 0; number < started->count; ++number) {
        const bool is_atomic = transfers == MF_WRITES && started->items[number].function != MF_COPY;
        if (is_atomic) pthread_mutex_lock(&self->run->atomics.lock);
        carry_out(started->items[number]);
        if (is_atomic) pthread_mutex_unlock(&self->run->atomics.lock);
    }
    started->count = 0;
}

// ---- Indices that depend on data ----

int64_t mf_lookup(mf_engine *self, int tensor, int64_t offset) {
    const mf_tensor table = self->run->tensors[tensor];
    if (offset < 0 || offset >= (int64_t)(mf_bytes_of(table) / mf_size_of(table.type))) return MF_OUTSIDE;
    if (table.type == MF_I64) return ((const int64_t *)table.data)[offset];
    if (table.type == MF_I16) return ((const int16_t *)table.data)[offset];
    if (table.type == MF_U8) return ((const uint8_t *)table.data)[offset];
    return table.type == MF_I32 ? ((const int32_t *)table.data)[offset] : ((const int8_t *)table.data)[offset];
}

int64_t mf_length(mf_engine *self, int number) {
    return self->run->tensors[self->run->program->tensor_count].shape[number];
}

void mf_trap(mf_engine *self, const char *message) {
    (void)self;
    fail(message);
}

// ---- Multicast and semaphores ----

// One point of a lattice, or NULL if it is this engine's own.
static instance *peer(const mf_engine *self, mf_peers peers, int64_t number) {
    const mf_level array = self->run->program->levels[peers.level];
    const int64_t x = peers.x + number % peers.columns * peers.x_step;
    const int64_t y = peers.y + number / peers.columns * peers.y_step;
    if (x == self->at.x[peers.level] && y == self->at.y[peers.level]) return NULL;
    require(0 <= x && x < array.columns && 0 <= y && y < array.rows, "a peer lies outside its array");
    mf_position at = self->at;
    at.x[peers.level] = (int)x;
    at.y[peers.level] = (int)y;
    instance *found = instance_at(self->run, self->kind->level, &at);
    require(found->rings, "a peer runs nothing");
    return found;
}

// The bytes of `other` at the address that `own` has here.
static char *counterpart(const mf_engine *self, const void *own, const instance *other) {
    const mf_program *program = self->run->program;
    for (int b = 0; b < program->buffer_count; ++b) {
        const mf_buffer *buffer = &program->buffers[b];
        if (buffer->level != self->kind->level) continue;
        const uintptr_t offset = (uintptr_t)own - (uintptr_t)ring_of(self, b)->bytes;
        if (offset < (size_t)buffer->slots * buffer->slot_bytes) return other->rings[b].bytes + offset;
    }
    fail("an address lies in no buffer");
}

void mf_send(mf_engine *self, void *source, void *target, size_t bytes, mf_peers peers) {
    const mf_rows whole = {1, (int64_t)bytes, 0, 0};
    for (int64_t number = 0; number < peers.columns * peers.rows; ++number) {
        const instance *other = peer(self, peers, number);
        if (other) start_copy(self, MF_SENDS, source, counterpart(self, target, other), whole);
    }
}

void mf_collect(mf_engine *self, void *source, void *target, size_t bytes, mf_type type, mf_peers peers) {
    mf_function function = MF_COPY;
    for (int64_t number = 0; number < peers.columns * peers.rows; ++number) {
        const instance *other = peer(self, peers, number);
        if (!other) continue;
        const transfer item = {target, counterpart(self, source, other), 1, (int64_t)bytes, 0, 0, function, type};
        start(self, MF_READS, item);
        function = MF_ADD;
    }
}

void mf_signal(mf_engine *self, int semaphore, mf_peers peers) {
    for (int64_t number = 0; number < peers.columns * peers.rows; ++number) {
        instance *other = peer(self, peers, number);
        if (other) advance(&other->semaphores[semaphore].guard, &other->semaphores[semaphore].count, 1);
    }
}

void mf_acquire(mf_engine *self, int semaphore, int64_t count) {
    counter *own = &instance_at(self->run, self->kind->level, &self->at)->semaphores[semaphore];
    pthread_mutex_lock(&own->guard.lock);
    while (own->count < count) pthread_cond_wait(&own->guard.changed, &own->guard.lock);
    own->count -= count;
    pthread_mutex_unlock(&own->guard.lock);
}

// ---- The host ----

void *mf_allocate(size_t bytes) {
    void *data = malloc(bytes);
    return data ? memset(data, POISON, bytes) : NULL;
}

void mf_release(void *data) { free(data); }
void mf_clear(void *data, size_t bytes) { memset(data, 0, bytes); }

static void join(place **places, place *newcomer) {
    newcomer->next = *places;
    *places = newcomer;
}

static void enlist(mf_run *run, const mf_kind *kind, mf_position at) {
    const mf_program *program = run->program;
    mf_engine *self = zeroed(1, sizeof *self);
    *self = (mf_engine){.run = run, .kind = kind, .at = at, .next = run->engines};
    run->engines = self;
    self->backs = zeroed(program->buffer_count, sizeof(place));
    self->fronts = zeroed(program->buffer_count, sizeof(place));
    for (int level = 0; level <= kind->level; ++level) furnish(program, level, instance_at(run, level, &at));
    for (int b = 0; b < program->buffer_count; ++b) {
        if (kind->roles[b] & MF_WRITER) join(&ring_of(self, b)->backs, &self->backs[b]);
        if (kind->roles[b] & MF_READER) join(&ring_of(self, b)->fronts, &self->fronts[b]);
    }
}

static void *run_engine(void *engine) {
    mf_engine *self = engine;
    self->kind->run(self, &self->at);
    for (int kind = 0; kind <= MF_SENDS; ++kind) {
        require(!self->started[kind].count, "an engine ends without awaiting its transfers");
        free(self->started[kind].items);
    }
    return NULL;
}

mf_run *mf_launch(const mf_program *program, const mf_tensor *tensors) {
    mf_run *run = zeroed(1, sizeof *run);
    *run = (mf_run){.program = program, .tensors = tensors};
    create(&run->atomics);
    for (int level = 0; level < program->level_count; ++level) {
        run->instances[level] = zeroed(instance_count(program, level), sizeof(instance));
    }
    for (const mf_kind *kind = program->kinds; kind < program->kinds + program->kind_count; ++kind) {
        for (int number = 0; number < instance_count(program, kind->level); ++number) {
            const mf_position at = position_of(program, kind->level, number);
            if (kind->network(&at) >= 0) enlist(run, kind, at);
        }
    }
    for (mf_engine *engine = run->engines; engine; engine = engine->next) {
        pthread_attr_t attributes;
        const size_t stacks = 1 + (engine->kind->accumulator_bytes + STACK_BYTES - 1) / STACK_BYTES;
        require(!pthread_attr_init(&attributes) && !pthread_attr_setstacksize(&attributes, stacks * STACK_BYTES) &&
                    !pthread_create(&engine->thread, &attributes, run_engine, engine),
                "cannot start a thread for every engine; raise the limit on threads, or plan for a smaller array");
        pthread_attr_destroy(&attributes);
    }
    return run;
}

void mf_barrier(mf_run *run) {
    for (mf_engine *engine = run->engines; engine; engine = engine->next) pthread_join(engine->thread, NULL);
    while (run->engines) {
        mf_engine *engine = run->engines;
        run->engines = engine->next;
        free(engine->backs);
        free(engine->fronts);
        free(engine);
    }
    for (int level = 0; level < run->program->level_count; ++level) {
        for (int number = 0; number < instance_count(run->program, level); ++number) {
            vacate(run->program, &run->instances[level][number]);
        }
        free(run->instances[level]);
    }
    destroy(&run->atomics);
    free(run);
}
