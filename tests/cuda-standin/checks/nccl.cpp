// NCCL's collectives and rules, between threads and between processes.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>

#include "harness.h"

struct Rank : Gpu {
    int rank;
    ncclComm_t comm;

    Rank(ncclUniqueId id, int rank, int size) : Gpu(rank), rank(rank) { OK(ncclCommInitRank(&comm, size, id, rank)); }

    int sum(float* values, size_t count) const {
        return ncclAllReduce(values, values, count, ncclFloat32, ncclSum, comm, stream);
    }

    // A first call waits on the host for the other ranks.
    void connect() const {
        OK(sum(upload({0}), 1));
        OK(synchronize());
    }

    ncclResult_t await_error() const {
        ncclResult_t error = ncclSuccess;
        for (; !error; usleep(1000)) OK(ncclCommGetAsyncError(comm, &error));
        return error;
    }
};

static ncclUniqueId unique_id() {
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    return id;
}

static void on_threads(int size, std::function<void(const Rank&)> body) {
    ncclUniqueId id = unique_id();
    std::vector<std::thread> threads;
    for (int rank = 0; rank < size; rank++) threads.emplace_back([=] { body(Rank(id, rank, size)); });
    for (std::thread& thread : threads) thread.join();
}

static void on_processes(int size, std::function<void(const Rank&)> body) {
    ncclUniqueId id = unique_id();
    for (int rank = 0; rank < size; rank++) {
        if (fork()) continue;
        alarm(60);
        body(Rank(id, rank, size));
        _exit(0);
    }
    for (int status; wait(&status) > 0;) OK(status);
}

static void every_collective(const Rank& self) {
    float local = self.rank + 1, *mine = self.upload({local, 10 * local, 100 * local}), *to = self.allocate(3);
    OK(ncclAllReduce(mine, to, 3, ncclFloat32, ncclAvg, self.comm, self.stream));
    EXPECT(self.download(to, 3) == Floats{2, 20, 200});
    OK(ncclReduceScatter(mine, to + self.rank, 1, ncclFloat32, ncclSum, self.comm, self.stream));
    OK(ncclAllGather(to + self.rank, to, 1, ncclFloat32, self.comm, self.stream));
    EXPECT(self.download(to, 3) == Floats{6, 60, 600});
    OK(ncclReduce(mine, self.rank == 1 ? to : nullptr, 3, ncclFloat32, ncclMax, 1, self.comm, self.stream));
    OK(ncclBroadcast(to, to, 3, ncclFloat32, 1, self.comm, self.stream));
    EXPECT(self.download(to, 3) == Floats{3, 30, 300});

    OK(ncclGroupStart());
    OK(ncclSend(mine, 1, ncclFloat32, (self.rank + 1) % 3, self.comm, self.stream));
    OK(ncclGroupStart());
    OK(ncclRecv(to, 1, ncclFloat32, (self.rank + 2) % 3, self.comm, self.stream));
    OK(ncclGroupEnd());
    OK(ncclGroupEnd());
    EXPECT(self.download(to, 1)[0] == (self.rank + 2) % 3 + 1);

    uint16_t* narrow = self.upload<uint16_t>({0x3f80});
    OK(ncclAllReduce(narrow, narrow, 1, ncclBfloat16, ncclSum, self.comm, self.stream));
    EXPECT(self.download(narrow, 1)[0] == 0x4040);

    constexpr size_t more_than_a_socket_holds = 1 << 20;
    float* large = self.upload(Floats(more_than_a_socket_holds, local));
    OK(self.sum(large, more_than_a_socket_holds));
    OK(ncclCommDestroy(self.comm));
    EXPECT(self.download(large, more_than_a_socket_holds) == Floats(more_than_a_socket_holds, 6));
}

CHECK(collectives_between_threads) { on_threads(3, every_collective); }
CHECK(collectives_between_processes) { on_processes(3, every_collective); }

CHECK(a_rank_that_waits_on_the_host_still_serves_its_peers) {
    int done[2];
    OK(pipe(done));
    ncclUniqueId second_id = unique_id();
    on_processes(2, [&](const Rank& self) {
        Rank second(second_id, self.rank, 2);
        second.stream = self.stream;
        float* value = self.upload({1});
        OK(self.sum(value, 1));
        OK(second.sum(value, 1));
        char byte = 0;
        if (self.rank == 0) EXPECT(read(done[0], &byte, 1) == 1);
        EXPECT(self.download(value, 1)[0] == 4);
        if (self.rank == 1) EXPECT(write(done[1], &byte, 1) == 1);
    });
}

CHECK(a_collective_that_does_not_wait_for_its_input_gives_nan) {
    on_threads(2, [](const Rank& self) {
        float* value = Gpu(self.rank).upload({7});
        OK(self.sum(value, 1));
        EXPECT(std::isnan(self.download(value, 1)[0]));
    });
}

CHECK(a_lost_peer_hangs_the_operation_until_an_abort) {
    on_processes(2, [](const Rank& self) {
        self.connect();
        if (self.rank == 1) return;
        OK(self.sum(self.upload({1}), 1));
        EXPECT(self.await_error() == ncclRemoteError);
        for (int i = 0; i < 5; i++) EXPECT(cuStreamQuery(self.stream) == CUDA_ERROR_NOT_READY);
        std::thread watchdog([&] {
            usleep(20000);
            OK(ncclCommAbort(self.comm));
        });
        OK(self.synchronize());
        watchdog.join();
    });
}

// Begins to join, on the current context.
static ncclComm_t join_without_blocking(ncclUniqueId id, int rank, int size) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm;
    EXPECT(ncclCommInitRankConfig(&comm, size, id, rank, &config) == ncclInProgress);
    return comm;
}

static ncclResult_t settle(ncclComm_t comm) {
    ncclResult_t state = ncclInProgress;
    while (state == ncclInProgress) OK(ncclCommGetAsyncError(comm, &state));
    return state;
}

CHECK(a_non_blocking_call_reaches_its_stream_only_once_it_has_settled) {
    Gpu gpu;
    ncclComm_t comm = join_without_blocking(unique_id(), 0, 1);
    OK(settle(comm));
    float *seven = gpu.upload({7}), *result = gpu.upload({0});
    EXPECT(ncclAllReduce(seven, result, 1, ncclFloat32, ncclSum, comm, gpu.stream) == ncclInProgress);
    EXPECT(gpu.download(result, 1)[0] == 0);
    OK(settle(comm));
    EXPECT(gpu.download(result, 1)[0] == 7);
    EXPECT(ncclCommFinalize(comm) == ncclInProgress);
    OK(settle(comm));
    OK(ncclCommDestroy(comm));
}

CATCHES(a_call_on_a_communicator_in_progress, "before the previous operation returned") {
    Gpu gpu;
    ncclComm_t comm = join_without_blocking(unique_id(), 0, 2);
    float* value = gpu.allocate(1);
    EXPECT(ncclAllReduce(value, value, 1, ncclFloat32, ncclSum, comm, gpu.stream) == ncclInvalidArgument);
    EXPECT(ncclCommDestroy(comm) == ncclInvalidArgument);
    OK(ncclCommAbort(comm));
}

CATCHES(a_launch_beside_another_in_progress, "may overtake") {
    Gpu gpu;
    ncclComm_t first = join_without_blocking(unique_id(), 0, 1), second = join_without_blocking(unique_id(), 0, 1);
    OK(settle(first) || settle(second));
    float* value = gpu.allocate(1);
    EXPECT(ncclAllReduce(value, value, 1, ncclFloat32, ncclSum, first, gpu.stream) == ncclInProgress);
    EXPECT(ncclAllReduce(value, value, 1, ncclFloat32, ncclSum, second, gpu.stream) == ncclInvalidUsage);
}

CATCHES(an_abort_while_a_thread_is_inside, "another thread is inside") {
    if (!fork()) {
        Rank self(unique_id(), 0, 1);
        OK(ncclGroupStart());
        OK(self.sum(self.allocate(1), 1));
        std::thread(ncclCommAbort, self.comm).join();
        _exit(0);
    }
    int status;
    EXPECT(wait(&status) > 0 && WEXITSTATUS(status) == 3);
}

CATCHES(two_communicators_on_streams_with_no_order, "no order between them") {
    on_threads(2, [second_id = unique_id()](const Rank& self) {
        Rank second(second_id, self.rank, 2);
        self.connect();
        second.connect();
        if (self.rank == 1) return;
        OK(self.sum(self.upload({1}), 1));
        OK(second.sum(second.upload({1}), 1));
        for (int i = 0; i < 2; i++) EXPECT(cuStreamQuery(second.stream) == CUDA_ERROR_NOT_READY);
        EXPECT(second.await_error() == ncclInvalidUsage);
    });
}

// No two ranks share two communicators, so only the cycle of all four is wrong.
CATCHES(rows_and_columns_in_orders_that_form_a_cycle, "different orders") {
    ncclUniqueId rows[] = {unique_id(), unique_id()}, columns[] = {unique_id(), unique_id()};
    std::atomic<bool> caught = false;
    on_threads(4, [&](const Rank& self) {
        int y = self.rank / 2, x = self.rank % 2;
        ncclComm_t comms[2];
        OK(ncclCommInitRank(&comms[0], 2, rows[y], x));
        OK(ncclCommInitRank(&comms[1], 2, columns[x], y));
        float* value = self.upload({1});
        for (int axis : {0, 1, x ^ y, 1 - (x ^ y)})
            OK(ncclAllReduce(value, value, 1, ncclFloat32, ncclSum, comms[axis], self.stream));
        while (!caught) {
            EXPECT(cuStreamQuery(self.stream) == CUDA_ERROR_NOT_READY);
            ncclResult_t error;
            OK(ncclCommGetAsyncError(comms[x ^ y], &error));
            if (error == ncclInvalidUsage) caught = true;
            usleep(1000);
        }
    });
}

CATCHES(counts_that_differ_between_ranks, "but rank 1 calls ncclAllReduce(count 2") {
    on_threads(2, [](const Rank& self) {
        // Or the call could still be waiting for its peer when the error comes, and return it.
        self.connect();
        OK(self.sum(self.allocate(2), self.rank + 1));
        for (int i = 0; i < 2; i++) EXPECT(cuStreamQuery(self.stream) == CUDA_ERROR_NOT_READY);
        EXPECT(self.await_error() == ncclInvalidUsage);
    });
}

CATCHES(first_sends_that_meet_no_receive, "not grouped alike") {
    on_threads(2, [](const Rank& self) {
        EXPECT(ncclSend(self.upload({1}), 1, ncclFloat32, 1 - self.rank, self.comm, self.stream) == ncclInvalidUsage);
    });
}

CATCHES(a_first_send_and_receive_that_meet_only_a_receive, "not grouped alike") {
    on_threads(2, [](const Rank& self) {
        OK(ncclGroupStart());
        if (self.rank == 0) OK(ncclSend(self.upload({1}), 1, ncclFloat32, 1, self.comm, self.stream));
        OK(ncclRecv(self.allocate(1), 1, ncclFloat32, 1 - self.rank, self.comm, self.stream));
        EXPECT(ncclGroupEnd() == ncclInvalidUsage);
    });
}

CATCHES(an_all_gather_that_is_not_quite_in_place, "in-place") {
    on_threads(2, [](const Rank& self) {
        float* all = self.allocate(2);
        EXPECT(ncclAllGather(all + 1 - self.rank, all, 1, ncclFloat32, self.comm, self.stream) == ncclInvalidArgument);
    });
}

CATCHES(a_root_out_of_range_fails_its_group, "invalid root") {
    Rank self(unique_id(), 0, 1);
    float* value = self.allocate(1);
    OK(ncclGroupStart());
    EXPECT(ncclBroadcast(value, value, 1, ncclFloat32, 1, self.comm, self.stream) == ncclInvalidArgument);
    EXPECT(ncclGroupEnd() == ncclInvalidArgument);
}

CATCHES(a_group_that_was_never_started, "not in a group") { EXPECT(ncclGroupEnd() == ncclInvalidUsage); }

CATCHES(two_ranks_on_one_gpu, "Duplicate GPU") {
    auto join = [id = unique_id()](int rank) {
        Gpu gpu;
        ncclComm_t comm;
        EXPECT(ncclCommInitRank(&comm, 2, id, rank) == ncclInvalidUsage);
    };
    std::thread other(join, 1);
    join(0);
    other.join();
}
