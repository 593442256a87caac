/* Runs a command as a sandbox, an old kernel or a file system would restrict it: restrict WHAT COMMAND...
 *   uring        io_uring cannot be set up, as under Docker's default profile
 *   uring-enter  it can, but takes no work
 *   uring-probe  it cannot say what it supports, as before Linux 5.6
 *   direct       O_DIRECT is refused
 *   threads      no thread can be started
 *   eventfd      no descriptor is left for an eventfd
 *   ordinary     no privileges, and no memory may be locked */
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { EXIT_CANNOT_RESTRICT = 77 };

#define LOAD(member) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, member))
#define REFUSE(number) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (number))
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

static struct sock_filter no_direct[] = {
    LOAD(nr),       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, __NR_openat, 0, 3),
    LOAD(args[2]),  BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, O_DIRECT, 0, 1),
    REFUSE(EINVAL), ALLOW,
};

static bool apply(struct sock_filter *filter, size_t bytes) {
    struct sock_fprog program = {(unsigned short)(bytes / sizeof *filter), filter};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
           prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

static bool refuse_call(unsigned call, unsigned cause) {
    struct sock_filter filter[] = {LOAD(nr), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1), REFUSE(cause),
                                   ALLOW};
    return apply(filter, sizeof filter);
}

/* Root keeps its files, but must heed their permissions and the limits, as any user does. */
static bool become_ordinary(void) {
    for (int capability = 0; geteuid() == 0 && prctl(PR_CAPBSET_READ, capability) >= 0; capability++)
        if (prctl(PR_CAPBSET_DROP, capability) != 0)
            return false;
    return setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}) == 0;
}

static bool restrict_to(const char *name) {
    if (strcmp(name, "direct") == 0)
        return apply(no_direct, sizeof no_direct);
    if (strcmp(name, "ordinary") == 0)
        return become_ordinary();
    if (strcmp(name, "uring-enter") == 0)
        return refuse_call(__NR_io_uring_enter, EPERM);
    if (strcmp(name, "uring-probe") == 0)
        return refuse_call(__NR_io_uring_register, EINVAL);
    if (strcmp(name, "threads") == 0)
        return refuse_call(__NR_clone3, EAGAIN) && refuse_call(__NR_clone, EAGAIN);
    if (strcmp(name, "eventfd") == 0)
        return refuse_call(__NR_eventfd2, EMFILE);
    return refuse_call(__NR_io_uring_setup, EPERM);
}

int main(int argc, char **argv) {
    if (argc < 3)
        return 2;
    if (!restrict_to(argv[1])) {
        perror(argv[1]);
        return EXIT_CANNOT_RESTRICT;
    }
    execv(argv[2], argv + 2);
    perror(argv[2]);
    return 127;
}
