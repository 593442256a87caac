/* Runs a command as a sandbox or a file system would restrict it: restrict uring|direct COMMAND... */
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { EXIT_CANNOT_RESTRICT = 77 };

#define LOAD(member) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, member))
#define REFUSE(number) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (number))
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

/* As Docker's default profile does. */
static struct sock_filter no_uring[] = {
    LOAD(nr),
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, __NR_io_uring_setup, 0, 1),
    REFUSE(EPERM),
    ALLOW,
};

static struct sock_filter no_direct[] = {
    LOAD(nr),       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, __NR_openat, 0, 3),
    LOAD(args[2]),  BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, O_DIRECT, 0, 1),
    REFUSE(EINVAL), ALLOW,
};

int main(int argc, char **argv) {
    if (argc < 3)
        return 2;
    struct sock_fprog program = {sizeof no_uring / sizeof *no_uring, no_uring};
    if (strcmp(argv[1], "direct") == 0)
        program = (struct sock_fprog){sizeof no_direct / sizeof *no_direct, no_direct};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
        perror("seccomp");
        return EXIT_CANNOT_RESTRICT;
    }
    execv(argv[2], argv + 2);
    perror(argv[2]);
    return 127;
}
