/* Makes two TAP devices, and passes each frame from one to the other after a delay.
 *
 *     delay_line DEVICE DEVICE MICROSECONDS
 *
 * `scripts/namespaces` builds its slow link from this, because not every kernel has netem. */

#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

/* A frame of the link's 9,000-byte MTU fits. A full queue leaves new frames in the kernel. */
enum { FRAME_BYTES = 9216, QUEUE_FRAMES = 256 };

struct frame {
    int64_t due;
    ssize_t len;
    char bytes[FRAME_BYTES];
};

/* The frames on their way in one direction. */
struct queue {
    int from, to;
    unsigned oldest, next;
    struct frame frames[QUEUE_FRAMES];
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static int make_device(const char *name) {
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int device = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (device < 0 || ioctl(device, TUNSETIFF, &request) < 0) err(1, "cannot make %s", name);
    return device;
}

static void read_frames(struct queue *queue, int64_t delay) {
    while (queue->next - queue->oldest < QUEUE_FRAMES) {
        struct frame *frame = &queue->frames[queue->next % QUEUE_FRAMES];
        frame->len = read(queue->from, frame->bytes, FRAME_BYTES);
        if (frame->len <= 0) return;
        frame->due = nanoseconds() + delay;
        queue->next++;
    }
}

/* Passes on the frames that are due. Returns the time until the next one is, or `longest`. */
static int64_t write_frames(struct queue *queue, int64_t longest) {
    for (; queue->oldest != queue->next; queue->oldest++) {
        struct frame *frame = &queue->frames[queue->oldest % QUEUE_FRAMES];
        int64_t left = frame->due - nanoseconds();
        if (left > 0) return left < longest ? left : longest;
        /* A device that is down refuses the frame, which is then lost as on a real link. */
        if (write(queue->to, frame->bytes, frame->len) < 0) continue;
    }
    return longest;
}

int main(int argc, char **argv) {
    if (argc != 4) errx(2, "usage: delay_line DEVICE DEVICE MICROSECONDS");
    static struct queue queues[2];
    queues[0].from = queues[1].to = make_device(argv[1]);
    queues[1].from = queues[0].to = make_device(argv[2]);
    int64_t delay = 1000 * atoll(argv[3]);
    struct pollfd devices[2] = {{queues[0].from, POLLIN, 0}, {queues[1].from, POLLIN, 0}};
    for (;;) {
        int64_t pause = 999999999;
        for (int way = 0; way < 2; way++) {
            read_frames(&queues[way], delay);
            pause = write_frames(&queues[way], pause);
        }
        ppoll(devices, 2, &(struct timespec){0, pause}, NULL);
    }
}
