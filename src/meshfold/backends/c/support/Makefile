# `make` builds ./run on POSIX threads. For a chip, build DEVICE against its own runtime instead of HOSTED.
CFLAGS ?= -O2
WARNINGS ?= -Wall -Wextra -Wpedantic -Wconversion -Wshadow
DEVICE := entry.c $(SOURCES)
HOSTED := pthreads/runtime.c pthreads/main.c

run: $(DEVICE:.c=.o) $(HOSTED:.c=.o)
	$(CC) $(CFLAGS) $(LDFLAGS) -pthread -o $@ $^ -lm

$(DEVICE:.c=.o): ENVIRONMENT := -ffreestanding
$(HOSTED:.c=.o): ENVIRONMENT := -pthread

%.o: %.c $(HEADERS)
	$(CC) -std=c11 $(ENVIRONMENT) $(WARNINGS) $(CPPFLAGS) $(CFLAGS) -I. -c -o $@ $<

.PHONY: clean
clean:
	rm -f run $(DEVICE:.c=.o) $(HOSTED:.c=.o)
