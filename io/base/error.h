/* The error type of every folder. A function returns a Status; when that is not STATUS_OK, the
 * calling thread's message names the file or value, the cause and, where there is one, the remedy. */
#ifndef IO_BASE_ERROR_H
#define IO_BASE_ERROR_H

/* The values are those of offload_status. */
typedef enum {
    STATUS_OK,
    STATUS_INVALID,     /* the caller's argument breaks a rule */
    STATUS_NOT_FOUND,   /* no such file or model */
    STATUS_DAMAGED,     /* a file breaks its format */
    STATUS_UNSUPPORTED, /* well formed, but not implemented or not available here */
    STATUS_IO,          /* the system or the network failed */
    STATUS_NO_MEMORY,   /* an allocation failed or the budget is too small */
    STATUS_CONTEXT_FULL,
    STATUS_CANCELLED,
} Status;

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Returns the calling thread's message, which is always valid UTF-8. */
const char *error_message(void);
void error_set(const char *format, ...) PRINTF_LIKE(1);
/* Puts "<text>: " before the current message. */
void error_prefix(const char *format, ...) PRINTF_LIKE(1);
/* Sets "<text>: <what errno `number` means>". */
void error_set_system(int number, const char *format, ...) PRINTF_LIKE(2);

/* These are macros so that static analysis sees which status comes back. */
#define FAIL(status, ...) (error_set(__VA_ARGS__), (status))
#define FAIL_SYSTEM(number, ...) (error_set_system((number), __VA_ARGS__), STATUS_IO)
#define FAIL_NO_MEMORY() FAIL(STATUS_NO_MEMORY, "out of memory in %s", __func__)

/* Returns a failure to the caller. Only for functions that have nothing to clean up. */
#define TRY(call)                                                                                            \
    do {                                                                                                     \
        Status tried_ = (call);                                                                              \
        if (tried_ != STATUS_OK)                                                                             \
            return tried_;                                                                                   \
    } while (0)

#endif
