/* Cards translate NoC coordinates, but ttnn 0.62 turns that off under a simulator. Loaded before ttnn,
   this library takes the place of two functions of its driver, which it names as the linker does. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

struct harvesting { size_t tensix, dram, ethernet, pcie; };
typedef void describe(void *, void *, bool, struct harvesting, int, unsigned char);

#define DESCRIBE_SOC \
    "_ZN2tt3umd16tt_SocDescriptorC1ENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEbNS0_15HarvestingMasksE9BoardTypeh"

describe describe_soc __asm__(DESCRIBE_SOC);
void describe_soc(void *self, void *path, bool translate, struct harvesting off, int board, unsigned char place) {
    if (!strcmp(getenv("SIMULATED_CHIP"), "blackhole")) { /* translation expects the harvesting of a P150 */
        off.ethernet = 0x120;
        off.pcie = 2;
    }
    describe *original = dlsym(dlopen("libdevice-f443ccd1.so", RTLD_NOW | RTLD_NOLOAD), DESCRIBE_SOC);
    original(self, path, true, off, board, place);
}

/* The original resets only a placeholder core, which has no translated coordinates on Blackhole. */
void reset_all(void *, void *) __asm__("_ZN2tt3umd19tt_SimulationDevice22send_tensix_risc_resetERKNS0_22TensixSoftResetOptionsE");
void reset_all(void *self, void *options) {}
