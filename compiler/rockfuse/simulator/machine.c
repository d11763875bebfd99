/* The machine that a kernel's lanes run on.
 *
 * Each lane is a fiber, which runs until it needs others: its wave at a matrix instruction or a
 * cross-lane move, its workgroup at a barrier.
 *
 * A wave runs alone up to its next barrier, so a missing barrier gives a
 * wrong result instead of a lucky one. The lane layouts here are the hardware's, written apart from
 * the compiler's chip table so that each checks the other.
 *
 * It is freestanding: building it needs no C library.
 */

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;
typedef float f32x16 __attribute__((vector_size(64)));

#define EXPORT __attribute__((visibility("default")))
#define STACK_BYTES (192 * 1024)
#define MAX_DEPTH 64
#define MAX_TRACE 2048
#define MAX_BANKS 64
#define MAX_IN_FLIGHT 64

/* Round to nearest, keep subnormals, and mask every exception. */
enum { DEFAULT_MXCSR = 0x1f80 };
enum Operand { F32, XF32, F16, BF16, I8, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ };
enum State { RUNNING, AT_MATRIX, AT_EXCHANGE, AT_TRANSPOSE, AT_BARRIER, ASLEEP, DONE };
enum Fault {
  NO_FAULT,
  GLOBAL_OUT_OF_BOUNDS,
  LDS_OUT_OF_BOUNDS,
  LDS_NEVER_WRITTEN,
  MISALIGNED,
  DIVERGENT_BARRIER,
  DIVERGENT_WAVE,
  HALF_WAVES_DIFFER,
  LDS_IN_FLIGHT,
};

typedef struct {
  u64 start, nbytes;
} Span;

/* Mirrored in machine.py. */
typedef struct {
  void (*entry)(void *arguments);
  void *arguments;
  const Span *buffers;
  const u64 *workgroups; /* the numbers of those to run */
  u8 *scratch;
  const u8 *lane_groups; /* of each four lanes, for 16-byte reads of LDS */
  u64 buffer_count, workgroup_count, resident;
  u64 grid_x, threads, wave_size, lds_bytes, banks, flushes_subnormals;
  u64 max_pauses; /* if not 0: count bank conflicts, and stop after so many barriers and sleeps */
  u64 lds_cycles, conflict_cycles;
  u64 fault, fault_workgroup, fault_thread, fault_address, fault_bytes, fault_is_write;
} Launch;

typedef struct {
  u32 is_wmma, side, operand, depth, fragment_bytes;
} Matrix;

typedef struct {
  u32 site, offset;
  u16 nbytes, is_write;
} LdsAccess;

/* A load straight to LDS that its wave has not waited for. */
typedef struct {
  u64 offset, data[2];
} DirectLoad;

typedef struct {
  u8 a[32], b[32], c[64];
  u8 nowhere[16]; /* what a buffer instruction reads or writes past the end */
  void *stack_pointer;
  struct Workgroup *workgroup;
  u32 thread, state, site;
  Matrix matrix;
  u32 offered, source, received; /* in a cross-lane move */
  u64 ballot;                    /* the lanes that offered anything but zero */
  LdsAccess *trace; /* since the wave last met */
  u32 traced;
  DirectLoad *direct_loads;
  u32 in_flight;
} __attribute__((aligned(64))) Lane;

typedef struct Workgroup {
  Launch *launch;
  u64 number, pauses;
  int alive;
  void *scheduler;
  Lane *lanes;
  u8 *lds, *written, *stacks;
  u8 *arriving; /* for each 16 bytes of LDS, the direct loads on their way there */
} Workgroup;

static __thread Lane *current;

/* Fibers */

__attribute__((naked, noinline)) static void switch_stack(void **save, void *resume) {
  __asm__("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
          "mov %rsp, (%rdi); mov %rsi, %rsp\n"
          "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

static void suspend(Lane *lane, enum State state, u32 site) {
  lane->state = state;
  lane->site = site;
  switch_stack(&lane->stack_pointer, lane->workgroup->scheduler);
}

static void start_lane(void) {
  Lane *lane = current;
  lane->workgroup->launch->entry(lane->workgroup->launch->arguments);
  suspend(lane, DONE, 0);
}

static void report(Lane *lane, enum Fault fault) {
  Launch *launch = lane->workgroup->launch;
  launch->fault = fault;
  launch->fault_workgroup = lane->workgroup->number;
  launch->fault_thread = lane->thread;
}

static void bad_access(Lane *lane, enum Fault fault, u64 address, u32 nbytes, u32 is_write) {
  Launch *launch = lane->workgroup->launch;
  launch->fault_address = address;
  launch->fault_bytes = nbytes;
  launch->fault_is_write = is_write;
  report(lane, fault);
  suspend(lane, DONE, 0);
}

/* Number formats. LLVM calls the last three where the host has no instruction for them. */

static float from_bits(u32 bits) { return (union { u32 bits; float value; }){bits}.value; }
static u32 to_bits(float value) { return (union { float value; u32 bits; }){value}.bits; }

static float from_f16(u16 half, int flush) {
  u32 sign = (half & 0x8000u) << 16, rest = (half & 0x7fffu) << 13;
  if (rest >= 0x1f << 23) return from_bits(sign | rest | 0xffu << 23);
  if (rest >= 1 << 23) return from_bits(sign | (rest + (112 << 23)));
  return from_bits(sign | to_bits(flush ? 0 : (half & 0x3ff) * 0x1p-24f));
}

static float from_bf16(u16 half, int flush) {
  return from_bits((flush && !(half & 0x7f80) ? half & 0x8000u : half) << 16);
}

EXPORT float __extendhfsf2(float half) { return from_f16(to_bits(half), 0); }

EXPORT float __truncsfhf2(float value) {
  u32 sign = to_bits(value) >> 16 & 0x8000, rest = to_bits(value) & 0x7fffffff;
  if (rest >= 143 << 23) return from_bits(sign | (rest > 0xffu << 23 ? 0x7e00 : 0x7c00));
  if (rest < 113 << 23) return from_bits(sign | (to_bits(from_bits(rest) + 0.5f) - (126 << 23)));
  return from_bits(sign | (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
}

EXPORT float __truncsfbf2(float value) {
  u32 bits = to_bits(value);
  return from_bits(value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* What a kernel calls */

EXPORT u32 sim_id(u32 which) {
  Workgroup *group = current->workgroup;
  u64 row = group->launch->grid_x;
  return which == 0 ? current->thread : which == 1 ? group->number % row : group->number / row;
}

EXPORT u8 *sim_lds(void) { return current->workgroup->lds; }

EXPORT void sim_check_lds(u8 *pointer, u32 nbytes, u32 is_write) {
  Lane *lane = current;
  Workgroup *group = lane->workgroup;
  u64 offset = pointer - group->lds, size = group->launch->lds_bytes;
  if (offset >= size || offset + nbytes > size)
    bad_access(lane, LDS_OUT_OF_BOUNDS, offset, nbytes, is_write);
  if (offset & (nbytes - 1)) bad_access(lane, MISALIGNED, offset, nbytes, is_write);
  if (group->arriving[offset / 16]) bad_access(lane, LDS_IN_FLIGHT, offset, nbytes, is_write);
  if (group->launch->max_pauses && lane->traced < MAX_TRACE)
    lane->trace[lane->traced++] = (LdsAccess){(u64)__builtin_return_address(0), offset, nbytes, is_write};
  /* One bit a byte. An aligned access of up to 16 bytes stays inside one word. */
  u32 *word = (u32 *)group->written + offset / 32, bits = ((1u << nbytes) - 1) << offset % 32;
  if (is_write) *word |= bits;
  else if ((*word & bits) != bits) bad_access(lane, LDS_NEVER_WRITTEN, offset, nbytes, 0);
}

EXPORT void sim_check_global(u8 *pointer, u32 nbytes, u32 is_write) {
  Lane *lane = current;
  Launch *launch = lane->workgroup->launch;
  if ((u64)pointer & (nbytes - 1)) bad_access(lane, MISALIGNED, (u64)pointer, nbytes, is_write);
  for (u64 i = 0; i < launch->buffer_count; i++) {
    u64 offset = (u64)pointer - launch->buffers[i].start, size = launch->buffers[i].nbytes;
    if (offset < size && offset + nbytes <= size) return;
  }
  bad_access(lane, GLOBAL_OUT_OF_BOUNDS, (u64)pointer, nbytes, is_write);
}

/* Chips differ on whether the wave's offset counts in the range check, and on an access that
 * straddles the end. Only a lane's own offset may therefore take it out of range. */
EXPORT u8 *sim_buffer(u8 *base, u64 records, u32 lane_offset, u32 wave_offset, u32 nbytes,
                      u32 is_write) {
  Lane *lane = current;
  u64 offset = (u64)lane_offset + wave_offset;
  if (records == 0 || (lane_offset >= records && offset >> 32 == 0)) {
    ((u64 *)lane->nowhere)[0] = ((u64 *)lane->nowhere)[1] = 0;
    return lane->nowhere;
  }
  if (offset + nbytes > records)
    bad_access(lane, GLOBAL_OUT_OF_BOUNDS, (u64)base + offset, nbytes, is_write);
  sim_check_global(base + offset, nbytes, is_write);
  return base + offset;
}

/* s_waitcnt vmcnt(0) */
EXPORT void sim_await_loads(void) {
  Lane *lane = current;
  Workgroup *group = lane->workgroup;
  for (DirectLoad *load = lane->direct_loads; lane->in_flight; lane->in_flight--, load++) {
    u64 *target = (u64 *)(group->lds + load->offset);
    target[0] = load->data[0], target[1] = load->data[1];
    ((u16 *)group->written)[load->offset / 16] = 0xffff;
    group->arriving[load->offset / 16]--;
  }
}

/* 16 bytes a lane, in the lanes' order. They may land at any time up to the wait, so until then
 * nobody may touch their place. */
EXPORT void sim_load_to_lds(const u64 *source, u8 *wave_start) {
  Lane *lane = current;
  Workgroup *group = lane->workgroup;
  u64 offset = wave_start - group->lds + lane->thread % group->launch->wave_size * 16;
  u64 size = group->launch->lds_bytes;
  if (offset >= size || offset + 16 > size) bad_access(lane, LDS_OUT_OF_BOUNDS, offset, 16, 1);
  if (offset % 16) bad_access(lane, MISALIGNED, offset, 16, 1);
  if (lane->in_flight == MAX_IN_FLIGHT) sim_await_loads(); /* the hardware's counter is full */
  lane->direct_loads[lane->in_flight++] = (DirectLoad){offset, {source[0], source[1]}};
  group->arriving[offset / 16]++;
}

EXPORT void sim_barrier(u32 site) { suspend(current, AT_BARRIER, site); }

/* s_sleep, in a loop that waits for another workgroup. */
EXPORT void sim_sleep(void) { suspend(current, ASLEEP, 0); }

EXPORT Lane *sim_matrix_slot(void) { return current; }

EXPORT void sim_matrix(u32 site, u32 is_wmma, u32 operand, u32 depth, u32 fragment_bytes) {
  current->matrix = (Matrix){is_wmma, 16, operand, depth, fragment_bytes};
  suspend(current, AT_MATRIX, site);
}

EXPORT void sim_matrix32(u32 site, u32 is_wmma, u32 operand, u32 depth, u32 fragment_bytes) {
  current->matrix = (Matrix){is_wmma, 32, operand, depth, fragment_bytes};
  suspend(current, AT_MATRIX, site);
}

/* After a transposing load of `count` 16-bit elements: from the lanes' a to their c. */
EXPORT void sim_transpose(u32 site, u32 count) {
  current->offered = count;
  suspend(current, AT_TRANSPOSE, site);
}

/* ds_read_b64_tr_b16 works within 16 lanes, and global_load_tr_b128 within 8. */
static void transpose(Lane *wave, u32 size) {
  for (u32 l = 0, count = wave->offered; l < size; l++) {
    for (u32 e = 0; e < count; e++) {
      u32 source = count == 4 ? (l & ~15) + 4 * e + (l >> 2 & 3) : (l & ~7) + e;
      ((u16 *)wave[l].c)[e] = ((u16 *)wave[source].a)[l % count];
    }
  }
}

static u32 exchange(u32 site, u32 value, u32 source) {
  Lane *lane = current;
  lane->offered = value;
  lane->source = source % lane->workgroup->launch->wave_size;
  suspend(lane, AT_EXCHANGE, site);
  return lane->received;
}

static void deliver(Lane *wave, u32 size) {
  u64 ballot = 0;
  for (u32 l = 0; l < size; l++) ballot |= (u64)(wave[l].offered != 0) << l;
  for (Lane *lane = wave; lane < wave + size; lane++)
    lane->received = wave[lane->source].offered, lane->ballot = ballot;
}

EXPORT u32 sim_first_lane(u32 site, u32 value) { return exchange(site, value, 0); }

EXPORT u64 sim_ballot(u32 site, u32 vote) {
  exchange(site, vote, 0);
  return current->ballot;
}

/* Of DPP's controls: quad_perm, row_ror and row_xmask. */
EXPORT u32 sim_dpp(u32 site, u32 value, u32 control) {
  u32 lane = current->thread;
  if (control < 0x100) return exchange(site, value, (lane & ~3) | (control >> 2 * (lane & 3) & 3));
  if (control >> 4 == 0x12) return exchange(site, value, (lane & ~15) | (lane - control & 15));
  if (control >> 4 == 0x16) return exchange(site, value, lane ^ (control & 15));
  __builtin_trap();
}

EXPORT u32 sim_permlanex16(u32 site, u32 value, u32 low_selects, u32 high_selects) {
  u32 lane = current->thread, selects = lane & 8 ? high_selects : low_selects;
  return exchange(site, value, ((lane & ~15) ^ 16) | (selects >> 4 * (lane & 7) & 15));
}

/* In its mode with masks, which works within 32 lanes. */
EXPORT u32 sim_swizzle(u32 site, u32 value, u32 offset) {
  u32 lane = current->thread;
  return exchange(site, value, (lane & ~31) | (((lane & offset) | offset >> 5) ^ offset >> 10) & 31);
}

EXPORT u32 sim_bpermute(u32 site, u32 value, u32 address) {
  return exchange(site, value, address / 4);
}

EXPORT float sim_dot2(u32 a, u32 b, float sum) {
  return sum + from_f16(a, 0) * from_f16(b, 0) + from_f16(a >> 16, 0) * from_f16(b >> 16, 0);
}

EXPORT u32 sim_dot4(u32 a, u32 b, u32 sum) {
  for (int shift = 0; shift < 32; shift += 8)
    sum += (signed char)(a >> shift) * (signed char)(b >> shift);
  return sum;
}

EXPORT u32 sim_permute(u32 high, u32 low, u32 selector) {
  u64 bytes = (u64)high << 32 | low;
  u32 result = 0;
  for (int shift = 0; shift < 32; shift += 8)
    result |= (u32)(bytes >> 8 * (selector >> shift & 7) & 0xff) << shift;
  return result;
}

/* v_exp_f32 and v_rcp_f32 are documented as accurate to 1 ULP, and flush subnormals. These give the
 * float on the far side of the exact value, which is the worst that this allows. */

static float approximately(double exact) {
  float nearest = exact;
  u32 bits = to_bits(nearest), magnitude = bits & 0x7fffffff;
  if (magnitude < 1 << 23) return from_bits(bits - magnitude);
  if (magnitude >= 0x7f7fffff || nearest == exact) return nearest;
  return from_bits((exact > nearest) == (exact > 0) ? bits + 1 : bits - 1);
}

EXPORT float sim_reciprocal(float x) { return approximately(1.0 / approximately(x)); }

EXPORT float sim_exp2(float x) {
  if (x != x) return x;
  double clamped = x < -200 ? -200 : x > 200 ? 200 : x;
  int whole = (int)(clamped + 200.5) - 200;
  double rest = (clamped - whole) * 0.6931471805599453, series = 1;
  for (int order = 9; order > 0; order--) series = 1 + series * rest * (1.0 / order);
  return approximately(series * (union { u64 bits; double value; }){(u64)(whole + 1023) << 52}.value);
}

/* Matrix instructions, side x side x depth */

static float from_float8(u8 byte, enum Operand type) {
  int digits = type <= E4M3_FNUZ ? 3 : 2, is_fnuz = type == E4M3_FNUZ || type == E5M2_FNUZ;
  int exponent = (byte & 0x7f) >> digits, fraction = byte & ((1 << digits) - 1);
  int bias = (digits == 3 ? 7 : 15) + is_fnuz;
  float magnitude = (fraction + (exponent ? 1 << digits : 0)) *
                    from_bits((127 + (exponent ? exponent : 1) - bias - digits) << 23);
  if (is_fnuz ? byte == 0x80 : type == E4M3 ? (byte & 0x7f) == 0x7f : exponent == 31)
    magnitude = from_bits(type == E5M2 && !fraction ? 0x7f800000 : 0x7fc00000);
  return byte & 0x80 ? -magnitude : magnitude;
}

static float operand_at(const u8 *fragment, u32 i, enum Operand type, int flush) {
  switch (type) {
  case F32: return ((const float *)fragment)[i];
  case XF32: return from_bits(((const u32 *)fragment)[i] & 0xffffe000);
  case F16: return from_f16(((const u16 *)fragment)[i], flush);
  case BF16: return from_bf16(((const u16 *)fragment)[i], flush);
  case I8: return ((const signed char *)fragment)[i]; /* 64 such products add up exactly in f32 */
  default: return from_float8(fragment[i], type);
  }
}

static void multiply(Lane *wave, u32 size, int flush) {
  Matrix m = wave->matrix;
  u32 per_lane = m.fragment_bytes / (m.operand <= XF32 ? 4 : m.operand >= I8 ? 1 : 2);
  int is_gfx11 = m.is_wmma && per_lane == m.depth; /* both half-waves hold all of k */
  float a[32][MAX_DEPTH];
  f32x16 b[2][MAX_DEPTH], d[2][32]; /* 16 columns at a time */

  for (u32 l = 0; l < size; l++) {
    if (is_gfx11 && l >= 16) {
      for (u32 i = 0; i < m.fragment_bytes; i++)
        if (wave[l].a[i] != wave[l - 16].a[i] || wave[l].b[i] != wave[l - 16].b[i])
          return report(wave + l, HALF_WAVES_DIFFER);
      continue;
    }
    for (u32 i = 0, own = l % m.side, k = l / m.side * per_lane; i < per_lane; i++, k++) {
      a[own][k] = operand_at(wave[l].a, i, m.operand, flush);
      b[own / 16][k][own % 16] = operand_at(wave[l].b, i, m.operand, flush);
    }
  }
  for (u32 half = 0; half < m.side / 16; half++) {
    for (u32 row = 0; row < m.side; row++) {
      f32x16 sum = {0};
      for (u32 k = 0; k < m.depth; k++) sum += a[row][k] * b[half][k];
      d[half][row] = sum;
    }
  }
  for (u32 l = 0; l < size; l++) {
    u32 count = m.side * m.side / size, group = l / m.side, column = l % m.side;
    for (u32 e = 0; e < count; e++) {
      u32 row = m.side == 32 ? e / 4 * 8 + group * 4 + e % 4
                : is_gfx11   ? 2 * e + group
                             : count * group + e;
      float product = d[column / 16][row][column % 16];
      if (m.operand == I8) ((u32 *)wave[l].c)[e] += (int)product;
      else ((float *)wave[l].c)[e] += product;
    }
  }
}

/* Bank conflicts. Each bank serves 4 bytes a cycle, so a wide access goes in phases of fewer lanes. */

static u32 phase_of(const Launch *launch, u32 lane, LdsAccess access) {
  if (access.nbytes == 16 && !access.is_write) return launch->lane_groups[lane / 4];
  return lane / (launch->banks * 4 / (access.nbytes > 4 ? access.nbytes : 4));
}

/* Lanes that touch the same word share it. Others in the same bank take a cycle each. */
static void count_instruction(Launch *launch, const LdsAccess **accesses) {
  for (u32 phase = 0; phase < 8; phase++) {
    u32 words[MAX_BANKS][64], depth[MAX_BANKS], cycles = 0;
    for (u32 bank = 0; bank < MAX_BANKS; bank++) ((volatile u32 *)depth)[bank] = 0;
    for (u32 l = 0; l < launch->wave_size; l++) {
      const LdsAccess *it = accesses[l];
      if (!it || phase_of(launch, l, *it) != phase) continue;
      for (u32 word = it->offset / 4; word * 4 < it->offset + it->nbytes; word++) {
        u32 bank = word % launch->banks, place = 0;
        while (place < depth[bank] && words[bank][place] != word) place++;
        if (place == depth[bank]) words[bank][depth[bank]++] = word;
        if (depth[bank] > cycles) cycles = depth[bank];
      }
    }
    launch->lds_cycles += cycles;
    launch->conflict_cycles += cycles ? cycles - 1 : 0;
  }
}

/* From the traces' ends: the lanes whose access is at the same site make one instruction. */
static void count_conflicts(Launch *launch, Lane *wave) {
  for (;;) {
    Lane *leader = wave;
    for (u32 l = 0; l < launch->wave_size; l++)
      if (wave[l].traced > leader->traced) leader = wave + l;
    if (!leader->traced) return;
    const LdsAccess *accesses[64];
    u32 site = leader->trace[leader->traced - 1].site;
    for (u32 l = 0; l < launch->wave_size; l++) {
      Lane *lane = wave + l;
      int joins = lane->traced && lane->trace[lane->traced - 1].site == site;
      accesses[l] = joins ? lane->trace + --lane->traced : 0;
    }
    count_instruction(launch, accesses);
  }
}

/* Scheduling */

static int same_place(const Lane *lane, const Lane *other) {
  return lane->state == other->state && lane->site == other->site;
}

/* Runs a wave until it is done or at a barrier. Returns 0 if it is asleep or has faulted. */
static int run_wave(Workgroup *group, Lane *wave) {
  Launch *launch = group->launch;
  Lane *end = wave + launch->wave_size;
  for (;;) {
    int asleep = 0, needs_wave = 0;
    for (Lane *lane = wave; lane < end; lane++) {
      if (lane->state == RUNNING || lane->state == ASLEEP) {
        current = lane;
        switch_stack(&group->scheduler, lane->stack_pointer);
        if (launch->fault) return 0;
      }
      asleep |= lane->state == ASLEEP;
      needs_wave |= AT_MATRIX <= lane->state && lane->state <= AT_TRANSPOSE;
    }
    if (launch->max_pauses) count_conflicts(launch, wave);
    if (asleep || !needs_wave) return !asleep;
    for (Lane *lane = wave; lane < end; lane++)
      if (!same_place(lane, wave)) return report(lane, DIVERGENT_WAVE), 0;
    if (wave->state == AT_MATRIX) multiply(wave, launch->wave_size, launch->flushes_subnormals);
    else if (wave->state == AT_TRANSPOSE) transpose(wave, launch->wave_size);
    else deliver(wave, launch->wave_size);
    if (launch->fault) return 0;
    for (Lane *lane = wave; lane < end; lane++) lane->state = RUNNING;
  }
}

/* Runs a workgroup until it is done, or waits for another. */
static void run_workgroup(Workgroup *group) {
  Launch *launch = group->launch;
  Lane *first = group->lanes, *end = first + launch->threads;
  for (;;) {
    int arrived = 1;
    for (Lane *wave = first; wave < end && !launch->fault; wave += launch->wave_size)
      arrived &= run_wave(group, wave);
    if (launch->max_pauses && ++group->pauses == launch->max_pauses) break;
    if (!arrived) return;
    for (Lane *lane = first; lane < end; lane++)
      if (!same_place(lane, first)) return report(lane, DIVERGENT_BARRIER);
    if (first->state == DONE) break;
    for (Lane *lane = first; lane < end; lane++) lane->state = RUNNING;
  }
  group->alive = 0;
}

static u64 padded(u64 nbytes) { return (nbytes + 1023) / 1024 * 1024; }

EXPORT u64 sim_scratch_bytes(u64 threads, u64 lds_bytes) {
  return 1024 + padded(threads * sizeof(Lane)) + 3 * padded(lds_bytes) + threads * STACK_BYTES;
}

static void start_workgroup(Workgroup *group, Launch *launch, u64 number) {
  *group = (Workgroup){.launch = launch, .number = number, .alive = 1};
  group->lanes = (Lane *)((u8 *)group + 1024);
  group->lds = (u8 *)group->lanes + padded(launch->threads * sizeof(Lane));
  group->written = group->lds + padded(launch->lds_bytes);
  group->arriving = group->written + padded(launch->lds_bytes);
  group->stacks = group->arriving + padded(launch->lds_bytes);
  for (u64 i = 0; i < padded(launch->lds_bytes) / 128; i++) ((volatile u64 *)group->arriving)[i] = 0;
  for (u64 i = 0; i < padded(launch->lds_bytes) / 64; i++) ((volatile u64 *)group->written)[i] = 0;
  for (u32 thread = 0; thread < launch->threads; thread++) {
    /* Staggered, or the tops of all stacks would compete for the same cache sets. */
    void **top = (void **)(group->stacks + (thread + 1) * STACK_BYTES - thread % 64 * 576);
    top[-2] = start_lane;
    Lane *lane = group->lanes + thread;
    lane->stack_pointer = top - 8;
    lane->workgroup = group;
    lane->trace = (LdsAccess *)(group->stacks + thread * STACK_BYTES);
    lane->direct_loads = (DirectLoad *)(lane->trace + MAX_TRACE);
    lane->traced = lane->in_flight = 0;
    lane->thread = thread;
    lane->state = RUNNING;
  }
}

/* Keeps `resident` workgroups alive at once, and starts the next whenever one ends. */
EXPORT void sim_run(Launch *launch) {
  /* The caller may flush subnormals, as after torch.set_flush_denormal. A GPU would not care. */
  u32 callers_mode = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(DEFAULT_MXCSR);
  u64 each = sim_scratch_bytes(launch->threads, launch->lds_bytes), started = 0;
  for (u64 slot = 0; slot < launch->resident; slot++)
    ((Workgroup *)(launch->scratch + slot * each))->alive = 0;
  for (int busy = 1; busy && !launch->fault;) {
    busy = 0;
    for (u64 slot = 0; slot < launch->resident && !launch->fault; slot++) {
      Workgroup *group = (Workgroup *)(launch->scratch + slot * each);
      if (!group->alive && started < launch->workgroup_count)
        start_workgroup(group, launch, launch->workgroups[started++]);
      if (group->alive) run_workgroup(group), busy = 1;
    }
  }
  __builtin_ia32_ldmxcsr(callers_mode);
}
