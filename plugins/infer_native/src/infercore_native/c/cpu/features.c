// Says which instruction sets this CPU and its system can run. It is compiled for the least of them all.
#include <stdbool.h>
#include <string.h>

#if defined(__x86_64__)

#include <cpuid.h>

static bool has_all(unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; }

static bool has(const char *name) {
    unsigned a, b, c, d, saved, leaves, newer = 0;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return false;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // the registers that the system keeps for each thread
    if (!__get_cpuid_count(7, 0, &leaves, &b, &c, &d) || !has_all(b, bit_AVX2) || !has_all(saved, 0x6)) return false;
    const bool is_wide = has_all(saved, 0xe0) && has_all(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
    if (!strcmp(name, "avx512")) return is_wide;
    if (!strcmp(name, "avx512-vnni")) return is_wide && has_all(c, 1 << 11);
    if (leaves >= 1) __get_cpuid_count(7, 1, &newer, &b, &c, &d);
    return !strcmp(name, "avx2") || (!strcmp(name, "avx-vnni") && has_all(newer, 1 << 4));
}

#else

#if defined(__APPLE__)

#include <sys/sysctl.h>

static bool is_on(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return !sysctlbyname(name, &value, &size, NULL, 0) && value;
}

static bool has_dotprod(void) { return true; }  // every Mac has
static bool has_i8mm(void) { return is_on("hw.optional.arm.FEAT_I8MM"); }

#else

#include <sys/auxv.h>

// HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack
static bool has_dotprod(void) { return getauxval(AT_HWCAP) >> 20 & 1; }
static bool has_i8mm(void) { return getauxval(AT_HWCAP2) >> 13 & 1; }

#endif

static bool has(const char *name) {
    if (!strcmp(name, "i8mm")) return has_dotprod() && has_i8mm();
    return !strcmp(name, "neon") || (!strcmp(name, "dotprod") && has_dotprod());
}

#endif

__attribute__((visibility("default"))) int can_run(const char *name) { return has(name); }
