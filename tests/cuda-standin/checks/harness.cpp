#include "harness.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

namespace {

struct Check {
    const char *name, *message;
    void (*body)();
};

std::vector<Check>& checks() {
    static std::vector<Check> all;
    return all;
}

bool passes(const Check& check) {
    int ends[2];
    OK(pipe(ends));
    fflush(stdout);
    pid_t child = fork();
    if (!child) {
        dup2(ends[1], STDERR_FILENO);
        alarm(120);
        check.body();
        _exit(0);
    }
    close(ends[1]);
    std::string printed;
    char chunk[4096];
    for (ssize_t size; (size = read(ends[0], chunk, sizeof chunk)) > 0;) printed.append(chunk, size);
    close(ends[0]);
    int status;
    waitpid(child, &status, 0);
    bool passed = status == 0 && (*check.message ? printed.find(check.message) != printed.npos : printed.empty());
    printf("%s %s\n", passed ? "ok    " : "FAILED", check.name);
    if (!passed) printf("wait status %d; wanted the message '%s'; got:\n%s", status, check.message, printed.c_str());
    return passed;
}

}  // namespace

bool add_check(const char* name, const char* message, void (*body)()) {
    checks().push_back({name, message, body});
    return true;
}

void expect(bool holds, const char* text, const char* file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: %s\n", file, line, text);
    _exit(1);
}

int main(int count, char** arguments) {
    int passed = 0, failed = 0;
    for (const Check& check : checks())
        if (count < 2 || strstr(check.name, arguments[1])) (passes(check) ? passed : failed)++;
    printf("%d passed, %d failed\n", passed, failed);
    return failed || !passed;
}
