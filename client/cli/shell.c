/* The shell. A line is a request, or a command after a dot, which no request can start with.
 *
 * On a terminal it has line editing and history, and outlives errors, Ctrl-C and the daemon's
 * restart. Elsewhere it runs a script, and stops at the first error. */
#include "client/cli/cli.h"

#include <ctype.h>
#include <histedit.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { HISTORY_LINES = 1000 };
static const char BYTE_ORDER_MARK[] = "\xef\xbb\xbf";

typedef struct {
    EditLine *editor; /* NULL for a script. */
    History *history;
    char *history_path;
    char *line; /* getline's. */
    size_t line_room, line_number;
} shell;

static bool continuing; /* libedit's prompt takes no context of ours. */

static char *prompt(EditLine *editor) {
    (void)editor;
    return continuing ? "... " : ">>> ";
}

static void start_editor(shell *in) {
    HistEvent event;
    const char *home = getenv("HOME");
    in->editor = must(el_init("bulkhead", stdin, stdout, stderr));
    in->history = must(history_init());
    history(in->history, &event, H_SETSIZE, HISTORY_LINES);
    history(in->history, &event, H_SETUNIQUE, 1);
    if (home != NULL && asprintf(&in->history_path, "%s/.bulkhead_history", home) < 0)
        must(NULL);
    if (in->history_path != NULL)
        history(in->history, &event, H_LOAD, in->history_path);
    el_set(in->editor, EL_EDITOR, "emacs");
    el_set(in->editor, EL_PROMPT, prompt);
    el_set(in->editor, EL_HIST, history, in->history);
    el_source(in->editor, NULL);
}

static void remember(shell *in, const char *text) {
    HistEvent event;
    history(in->history, &event, H_ENTER, text);
    if (in->history_path != NULL) {
        const mode_t mask = umask(077);
        history(in->history, &event, H_SAVE, in->history_path);
        umask(mask);
    }
}

/* The next line and its size, or NULL at the end of the input or on a signal. */
static const char *read_line(shell *in, size_t *size) {
    if (in->editor != NULL) {
        /* EL_SIGNAL would see to this, but it also passes signals on to our whole group. */
        el_resize(in->editor);
        const char *line = el_gets(in->editor, &(int){0});
        *size = line != NULL ? strlen(line) : 0;
        return line;
    }
    const ssize_t got = getline(&in->line, &in->line_room, stdin);
    if (got < 0)
        return NULL;
    in->line_number++;
    const size_t mark = strlen(BYTE_ORDER_MARK);
    const size_t skipped = strncmp(in->line, BYTE_ORDER_MARK, mark) == 0 ? mark : 0;
    *size = (size_t)got - skipped;
    return in->line + skipped;
}

static bool is_command(const char *line) {
    line += strspn(line, " \t");
    return line[0] == '.' && isalpha((unsigned char)line[1]);
}

static int bracket_balance(const char *at) {
    int depth = 0;
    while (*at != '\0') {
        const char *end = skip_quoted(at);
        depth += (strchr("([{", *at) != NULL) - (strchr(")]}", *at) != NULL);
        at = end > at ? end : at + 1;
    }
    return depth;
}

/* Reads lines until their brackets close. The caller frees them. NULL if there are none. */
static char *read_entry(shell *in, size_t *size) {
    char *text;
    FILE *out = must(open_memstream(&text, size));
    const char *line;
    size_t line_size;
    int depth = 0;
    for (continuing = false; (line = read_line(in, &line_size)) != NULL; continuing = true) {
        fwrite(line, 1, line_size, out);
        depth += bracket_balance(line);
        if (depth <= 0 || (!continuing && is_command(line)))
            break;
    }
    must(fclose(out) == 0 ? text : NULL);
    if (*size > 0 && !interrupted)
        return text;
    free(text);
    return NULL;
}

static bool run_command(const char *text) {
    Tokenizer *splitter = must(tok_init(NULL));
    const char **words;
    int count;
    const bool ran = tok_str(splitter, text, &count, &words) == 0
                         ? dispatch(count, (char **)words, true) == EXIT_SUCCESS
                         : report("SyntaxError", "a quotation mark is not closed");
    tok_end(splitter);
    return ran;
}

static char *trim(char *text) {
    for (size_t size = strlen(text); size > 0 && isspace((unsigned char)text[size - 1]);)
        text[--size] = '\0';
    return text + strspn(text, " \t");
}

static bool is_farewell(const char *text) {
    static const char *const words[] = {".quit", ".exit", "quit", "exit", "quit()", "exit()"};
    for (size_t i = 0; i < sizeof words / sizeof words[0]; i++)
        if (strcmp(text, words[i]) == 0)
            return true;
    return false;
}

/* What follows a lone CR would be lost in a comment, or taken for part of a command. */
static bool has_lone_return(const char *text) {
    while ((text = strchr(text, '\r')) != NULL)
        if (*++text != '\n')
            return true;
    return false;
}

static bool run_entry(shell *in, char *text) {
    if (has_lone_return(text))
        return report("SyntaxError", "a line has a CR within it: lines must end with LF or CRLF");
    if (text[0] == '\0' || text[0] == '#')
        return true;
    if (in->editor != NULL)
        remember(in, text);
    if (is_command(text) || strcmp(text, "help") == 0)
        return run_command(text + (text[0] == '.'));
    return command_run(&(invocation){.words = &text, .count = 1});
}

bool command_shell(void) {
    shell in = {0};
    if (connection() == NULL)
        return false;
    if (isatty(STDIN_FILENO)) {
        printf("Bulkhead %s. Type NumPy statements, or .help.\n", bh_version());
        start_editor(&in);
    }
    bool fine = true;
    for (bool more = true; more && (fine || in.editor != NULL) && !interrupted;) {
        size_t size;
        char *entry = read_entry(&in, &size);
        if (entry != NULL && strlen(entry) < size)
            fine = report("SyntaxError", "the input has a NUL byte: it must be UTF-8 text");
        else if (entry != NULL && !is_farewell(trim(entry)))
            fine = run_entry(&in, trim(entry));
        else
            more = interrupted;
        if (in.editor != NULL && entry == NULL)
            putchar('\n');
        if (in.editor != NULL && interrupted == SIGINT)
            interrupted = 0;
        fflush(stdout);
        free(entry);
    }
    if (in.editor != NULL) {
        el_end(in.editor);
        history_end(in.history);
    } else if (!fine) {
        report("bulkhead", "the script stopped at line %zu", in.line_number);
    }
    free(in.history_path);
    free(in.line);
    return fine || in.editor != NULL;
}
