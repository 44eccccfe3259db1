// All that meshfold's programs ask of a chip. To port them, implement the functions of this file.
#ifndef MESHFOLD_RUNTIME_H
#define MESHFOLD_RUNTIME_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// ---- What a program says of itself. Levels, tensors, buffers and semaphores are numbered from 0. ----

enum { MF_MOST_LEVELS = 6 };

typedef enum { MF_F32, MF_F16, MF_BF16, MF_FP8, MF_I8, MF_I32, MF_I64, MF_BOOL, MF_U8, MF_I16 } mf_type;

// The array in which a level's instances stand, within one instance of the level before. Level 0 is 1 by 1.
typedef struct { int columns, rows; } mf_level;

// An instance's column and row at its own level, and at each level that encloses it.
typedef struct { int x[MF_MOST_LEVELS], y[MF_MOST_LEVELS]; } mf_position;

// Where the plan expects a tensor: page (r, c) is in bank (r * pitch + c) % banks of the memories of `level`.
// Programs never depend on this, so a runtime may lay tensors out otherwise, at some cost in speed.
typedef struct { int level; int64_t page_rows, page_columns, pitch; } mf_home;

// `slots` adjacent slots, from `address` on, in the memory of every instance of `level`.
typedef struct { int level; mf_type type; size_t address, slot_bytes; int slots; } mf_buffer;

// One running engine. The runtime defines it.
typedef struct mf_engine mf_engine;

enum { MF_WRITER = 1, MF_READER = 2 };

// A kind of engine: a data mover, or the compute engine.
typedef struct {
    int level;
    void (*run)(mf_engine *self, const mf_position *at);
    // Which of the array's networks it uses there, or -1 where it is not started.
    int (*network)(const mf_position *at);
    // For each buffer, whether it is one of that queue's writers, readers, both or neither.
    const unsigned char *roles;
    // The stack that it needs for accumulators, beyond a few hundred bytes of scalars.
    size_t accumulator_bytes;
} mf_kind;

typedef struct {
    int level_count, tensor_count, buffer_count, semaphore_count, kind_count;
    const mf_level *levels;
    const mf_home *homes;
    const mf_buffer *buffers;
    const mf_kind *kinds;
} mf_program;

// ---- The host ----

// A dense row-major tensor. Only the runtime looks at `data`, which may be a device's address or a handle.
typedef struct { void *data; mf_type type; int rank; const int64_t *shape; } mf_tensor;

// Room for a tensor between two launches, or NULL.
void *mf_allocate(size_t bytes);
void mf_release(void *data);
void mf_clear(void *data, size_t bytes);

typedef struct mf_run mf_run;

// Empties every queue, zeroes every semaphore, and only then starts the engines. `tensors` outlives the run.
mf_run *mf_launch(const mf_program *program, const mf_tensor *tensors);
// Blocks until every engine has returned, and the host and the next launch can see all that they wrote.
void mf_barrier(mf_run *run);

// ---- Buffers and queues ----
// A queue is a ring in which each engine has its own place. A slot is ready when all the queue's writers have
// pushed it, and free when all its readers have popped it. A push or a pop publishes the engine's earlier stores.
// A buffer of an enclosing level is that of the instance which encloses this engine; only copies touch its slots.

// The one slot of a buffer that is no queue.
void *mf_scratch(mf_engine *self, int buffer);
// The slot `offset` past the next that this engine would push, or pop.
void *mf_back(mf_engine *self, int queue, int64_t offset);
void *mf_front(mf_engine *self, int queue, int64_t offset);

// Blocks until `count` slots at the back are free. Reserving twice claims no more than once.
void mf_reserve(mf_engine *self, int queue, int64_t count);
void mf_push(mf_engine *self, int queue, int64_t count);
// Blocks until `count` slots at the front are ready.
void mf_wait(mf_engine *self, int queue, int64_t count);
void mf_pop(mf_engine *self, int queue, int64_t count);

// ---- DMA. A transfer may take place at any time between its start and the end of mf_await. ----

// `count` rows of `bytes` each, whose starts are so many bytes apart in this engine's memory and at the far end.
typedef struct { int64_t count, bytes, near_pitch, far_pitch; } mf_rows;

typedef enum { MF_READS, MF_WRITES, MF_SENDS } mf_transfers;
typedef enum { MF_COPY, MF_ADD, MF_MAX, MF_MIN } mf_function;

// From and to a tensor. `offset` counts bytes in its row-major order.
void mf_read(mf_engine *self, void *near, int tensor, int64_t offset, mf_rows rows);
void mf_write(mf_engine *self, void *near, int tensor, int64_t offset, mf_rows rows);
// A write that combines each element with the tensor's, atomically. Its rows may coincide.
// MF_MAX and MF_MIN pass NaN on.
void mf_combine(mf_engine *self, void *near, int tensor, int64_t offset, mf_rows rows, mf_function function);
// From and to the memory of an enclosing level. They count as reads and as writes.
void mf_copy_in(mf_engine *self, void *near, void *far, mf_rows rows);
void mf_copy_out(mf_engine *self, void *near, void *far, mf_rows rows);
// Blocks until this engine's reads have landed, its writes are acknowledged, or its sends have left.
void mf_await(mf_engine *self, mf_transfers transfers);

// ---- Indices that depend on data. Only kernels with such indices call these, from any engine. ----

#define MF_OUTSIDE (INT64_C(1) << 40)

// Element `offset` of a tensor of integers that the launch does not write, or MF_OUTSIDE if it has no such element.
int64_t mf_lookup(mf_engine *self, int tensor, int64_t offset);
// Reports an index outside its tensor, and does not return.
_Noreturn void mf_trap(mf_engine *self, const char *message);

// ---- Lengths that each call chooses. Only kernels with such lengths call this, from any engine. ----

// They are the shape of one more tensor, which has no data and follows the program's own.
int64_t mf_length(mf_engine *self, int number);

// ---- Multicast and semaphores ----

// A lattice of positions in the array of `level`, less this engine's own. Its other coordinates stay the same.
typedef struct { int level; int64_t x, y, columns, rows, x_step, y_step; } mf_peers;

// Starts to copy the slot `source` to each peer, at the address that the slot `target` has here.
void mf_send(mf_engine *self, void *source, void *target, size_t bytes, mf_peers peers);
// Starts a read, into `target`, of the sum of the peers' slots at the address that `source` has here.
// Only plans with `combine = network` call it. Integers wrap.
void mf_collect(mf_engine *self, void *source, void *target, size_t bytes, mf_type type, mf_peers peers);
// Adds 1 to each peer's semaphore, arriving behind all the sends that this engine has awaited.
void mf_signal(mf_engine *self, int semaphore, mf_peers peers);
// Blocks until this instance's semaphore reaches `count`, then takes that much from it.
void mf_acquire(mf_engine *self, int semaphore, int64_t count);

// ---- Nothing below is a runtime's to implement ----

static inline size_t mf_size_of(mf_type type) {
    if (type == MF_F16 || type == MF_BF16 || type == MF_I16) return 2;
    return type == MF_I64 ? 8 : type == MF_F32 || type == MF_I32 ? 4 : 1;
}

static inline size_t mf_bytes_of(mf_tensor tensor) {
    size_t bytes = mf_size_of(tensor.type);
    for (int d = 0; d < tensor.rank; ++d) bytes *= (size_t)tensor.shape[d];
    return bytes;
}

// Whether `given` has data, and the type and shape of `planned`.
static inline bool mf_matches(mf_tensor given, mf_tensor planned) {
    bool same = given.data && given.type == planned.type && given.rank == planned.rank;
    for (int d = 0; same && d < given.rank; ++d) same = given.shape[d] == planned.shape[d];
    return same;
}

#endif
