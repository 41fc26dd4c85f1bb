/* Preloaded into a job, this makes its MPI behave as some others do. shim.rs defines one macro. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define FORWARD(name, ...) \
    static __typeof__(&name) real; \
    if (!real) real = REAL(name); \
    return real(__VA_ARGS__)

static void require(int condition, const char *otherwise) {
    if (!condition) {
        dprintf(2, "shim: %s\n", otherwise);
        _exit(99);
    }
}

#ifdef MAX_TAG
int MPI_Comm_get_attr(MPI_Comm comm, int key, void *value, int *found) {
    static int max_tag = MAX_TAG;
    int code = REAL(MPI_Comm_get_attr)(comm, key, value, found);
    if (key == MPI_TAG_UB) *(int **)value = &max_tag;
    return code;
}

int MPI_Isend(const void *data, int len, MPI_Datatype type, int to, int tag, MPI_Comm comm,
              MPI_Request *request) {
    require(tag <= MAX_TAG, "a tag is over the limit");
    FORWARD(MPI_Isend, data, len, type, to, tag, comm, request);
}
#endif

#ifdef ABORT_EXITS
int MPI_Abort(MPI_Comm comm, int status) {
    dprintf(2, "shim: MPI_Abort calls exit\n");
    exit(status);
}
#endif

#ifdef TEST_EXITS
int MPI_Test(MPI_Request *request, int *done, MPI_Status *status) {
    if (gettid() == getpid() && access(TEST_EXITS, F_OK) == 0 && unlink(TEST_EXITS) == 0) {
        dprintf(2, "shim: MPI_Test calls exit\n");
        exit(1);
    }
    FORWARD(MPI_Test, request, done, status);
}
#endif

#ifdef STOP_IN_LONG_RECEIVE
int MPI_Irecv(void *room, int len, MPI_Datatype type, int from, int tag, MPI_Comm comm,
              MPI_Request *request) {
    while (len >= 1 << 20) pause();
    FORWARD(MPI_Irecv, room, len, type, from, tag, comm, request);
}
#endif

#ifdef ONE_THREAD
int MPI_Init_thread(int *argc, char ***argv, int wanted, int *granted) {
    require(wanted < MPI_THREAD_MULTIPLE, "a rank has asked for more threads than it needs");
    FORWARD(MPI_Init_thread, argc, argv, MPI_THREAD_SINGLE, granted);
}
#endif

#ifdef LOSES_DATA
int MPI_Irecv(void *room, int len, MPI_Datatype type, int from, int tag, MPI_Comm comm,
              MPI_Request *request) {
    FORWARD(MPI_Irecv, len < 16 << 10 ? room : malloc(len), len, type, from, tag, comm, request);
}
#endif

#ifdef CANCEL_BLOCKS
int MPI_Isend(const void *data, int len, MPI_Datatype type, int to, int tag, MPI_Comm comm,
              MPI_Request *request) {
    while (len >= 1 << 20) pause();
    FORWARD(MPI_Isend, data, len, type, to, tag, comm, request);
}

int MPI_Cancel(MPI_Request *request) {
    for (;;) pause();
}
#endif

#ifdef NO_ANY_SOURCE
int MPI_Irecv(void *room, int len, MPI_Datatype type, int from, int tag, MPI_Comm comm,
              MPI_Request *request) {
    require(from != MPI_ANY_SOURCE, "a receive has named no sender");
    FORWARD(MPI_Irecv, room, len, type, from, tag, comm, request);
}
#endif

#ifdef WATCH_FORKS
static pid_t parent;
static MPI_Comm_delete_attr_function *on_finalize;
static void *attribute;

#define IN_PARENT(name, ...) \
    require(!parent || parent == getpid(), "a forked child has called " #name); \
    FORWARD(name, __VA_ARGS__)

int MPI_Comm_create_keyval(MPI_Comm_copy_attr_function *copied,
                           MPI_Comm_delete_attr_function *deleted, int *key, void *state) {
    parent = getpid();
    on_finalize = deleted;
    FORWARD(MPI_Comm_create_keyval, copied, deleted, key, state);
}

int MPI_Comm_set_attr(MPI_Comm comm, int key, void *value) {
    attribute = value;
    FORWARD(MPI_Comm_set_attr, comm, key, value);
}

/* In a child it only runs the callback, since the rest would end the parent's MPI. */
int MPI_Finalize(void) {
    if (parent == getpid()) return REAL(MPI_Finalize)();
    return on_finalize((MPI_Comm)0, 0, attribute, NULL);
}

int MPI_Isend(const void *data, int len, MPI_Datatype type, int to, int tag, MPI_Comm comm,
              MPI_Request *request) {
    IN_PARENT(MPI_Isend, data, len, type, to, tag, comm, request);
}

int MPI_Test(MPI_Request *request, int *done, MPI_Status *status) {
    IN_PARENT(MPI_Test, request, done, status);
}

int MPI_Iprobe(int from, int tag, MPI_Comm comm, int *found, MPI_Status *status) {
    IN_PARENT(MPI_Iprobe, from, tag, comm, found, status);
}

int MPI_Comm_size(MPI_Comm comm, int *size) { IN_PARENT(MPI_Comm_size, comm, size); }

int MPI_Abort(MPI_Comm comm, int status) { IN_PARENT(MPI_Abort, comm, status); }
#endif
