/* Preloaded into an x86-64 binary with a fixed address, it logs the first call of each function.
 *
 * TRACE_BINARY  the binary; any other program is left alone
 * TRACE_STARTS  a file with the functions' addresses in rising order, in hexadecimal
 * TRACE_LOG     the file that gets the addresses of those that ran
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#define BREAKPOINT 0xcc
#define MOST_FUNCTIONS 200000

static char *code, *original;
static int log_file;

static void on_breakpoint(int signal, siginfo_t *info, void *context) {
    greg_t *next_instruction = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    char *start = (char *)--*next_instruction;
    *start = original[start - code];
    dprintf(log_file, "%p\n", start);
}

__attribute__((constructor)) static void set_breakpoints(void) {
    if (strcmp(realpath("/proc/self/exe", NULL), getenv("TRACE_BINARY")) != 0) return;
    static char *starts[MOST_FUNCTIONS];
    size_t count = 0;
    FILE *list = fopen(getenv("TRACE_STARTS"), "r");
    log_file = open(getenv("TRACE_LOG"), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644);
    if (!list || log_file < 0) err(1, "cannot open the trace's files");
    while (count < MOST_FUNCTIONS && fscanf(list, "%p", &starts[count]) == 1) count++;
    fclose(list);

    code = starts[0] - (size_t)starts[0] % getpagesize();
    size_t size = starts[count - 1] + 1 - code;
    if (mprotect(code, size, PROT_READ | PROT_WRITE | PROT_EXEC) != 0) err(1, "cannot change the code");
    original = memcpy(malloc(size), code, size);
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_breakpoint, .sa_flags = SA_SIGINFO}, NULL);
    for (size_t i = 0; i < count; i++) *starts[i] = BREAKPOINT;
}
