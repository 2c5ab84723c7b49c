/* The part of Linux's io_uring ABI that Pulsar calls. Where the kernel has a union, only the member
 * that we use is named. A test in src/sys/uring.rs compares all of it with <linux/io_uring.h>. */

typedef unsigned char u8_t;
typedef unsigned short u16_t;
typedef unsigned int u32_t;
typedef unsigned long long u64_t;

#define IORING_OP_READ 22
#define IORING_FEAT_SINGLE_MMAP 1
#define IORING_OFF_SQ_RING 0
#define IORING_OFF_SQES 0x10000000

/* A request. */
struct io_uring_sqe {
    u8_t opcode;
    u8_t flags;
    u16_t ioprio;
    int fd;
    u64_t off;
    u64_t addr;
    u32_t len;
    u32_t rw_flags;
    u64_t user_data;
    u64_t unused[3];
};

/* A completion. `res` is a count of bytes, or a negated errno. */
struct io_uring_cqe {
    u64_t user_data;
    int res;
    u32_t flags;
};

/* Where the fields of the two rings are in their mapping, in bytes. */
struct io_sqring_offsets {
    u32_t head;
    u32_t tail;
    u32_t unused_before[4];
    u32_t array;
    u32_t unused_after[3];
};

struct io_cqring_offsets {
    u32_t head;
    u32_t tail;
    u32_t unused_before[3];
    u32_t cqes;
    u32_t unused_after[4];
};

struct io_uring_params {
    u32_t sq_entries;
    u32_t cq_entries;
    u32_t unused_before[3];
    u32_t features;
    u32_t unused_after[4];
    struct io_sqring_offsets sq_off;
    struct io_cqring_offsets cq_off;
};
