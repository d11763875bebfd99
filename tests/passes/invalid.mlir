// Each part must be refused with its message. tests/dialects has the messages on shapes.

// expected-error: rock.gemm: unknown attribute 'fp16_altt'; it may have: blocks, fp16_alt, 
!square = tensor<1x8x8xf16>
func.func @main(%a: !square) {
  %0 = "rock.gemm"(%a, %a) {fp16_altt = "banana"} : (!square, !square) -> !square
  return
}

// -----

// expected-error: rock.copy: unknown attribute 'fast'; it may have: none
func.func @main(%x: tensor<8xf32>) {
  %0 = "rock.copy"(%x) {fast = true} : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

// expected-error: fp16_alt must be true or false, not 'banana'
!square = tensor<1x8x8xf16>
func.func @main(%a: !square) {
  %0 = "rock.gemm"(%a, %a) {fp16_alt = "banana"} : (!square, !square) -> !square
  return
}

// -----

// expected-error: solver must be a string, not 3
!square = tensor<1x8x8xf16>
func.func @main(%a: !square) {
  %0 = "rock.gemm"(%a, %a) {solver = 3} : (!square, !square) -> !square
  return
}

// -----

// expected-error: tiles must be a dictionary, not (64, 64)
!square = tensor<1x8x8xf16>
func.func @main(%a: !square) {
  %0 = "rock.gemm"(%a, %a) {tiles = [64, 64]} : (!square, !square) -> !square
  return
}

// -----

// expected-error: k_limits must be an array, not 4
!square = tensor<1x8x8xf16>
func.func @main(%a: !square) {
  %0 = "rock.gemm"(%a, %a) {k_limits = 4} : (!square, !square) -> !square
  return
}

// -----

// expected-error: k_limits[0] must be an integer of at least 0, not -1
!square = tensor<1x8x8xf16>
func.func @main(%a: !square) {
  %0 = "rock.gemm"(%a, %a) {k_limits = [-1]} : (!square, !square) -> !square
  return
}

// -----

// expected-error: gradient holds what is no number, string, size or transform
!square = tensor<1x8x8xf16>
func.func @main(%a: !square) {
  %0 = "rock.gemm"(%a, %a) {gradient} : (!square, !square) -> !square
  return
}

// -----

// expected-error: unknown precision for f16 on gfx942: 'f17'
!square = tensor<1x8x8xf16>
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main(%a: !square) {
    %0 = "rock.gemm"(%a, %a) {precision = "f17"} : (!square, !square) -> !square
    return
  }
}

// -----

// expected-error: unknown precision for f16 on gfx942: 'i8'
!square = tensor<1x8x8xf16>
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main(%a: !square) {
    %0 = "rock.gemm"(%a, %a) {precision = "i8"} : (!square, !square) -> !square
    return
  }
}

// -----

// expected-error: chain[0] must be a transform, not 1
func.func @main(%x: tensor<8xf32>) {
  %0 = "rock.transform"(%x) {chain = [1]} : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

// expected-error: chain holds what is no number, string, size or transform
func.func @main(%x: tensor<8xf32>) {
  %0 = "rock.transform"(%x) {chain = [{kind = "rotate", axis = 0}]} : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

// expected-error: chain[0].before must be an integer, not 0.5
func.func @main(%x: tensor<8xf32>) {
  %0 = "rock.transform"(%x) {chain = [{kind = "pad", axis = 0, before = 0.5, after = 0}]} : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

// expected-error: chain[0].fill must be a number, not 'zero'
func.func @main(%x: tensor<8xf32>) {
  %0 = "rock.transform"(%x) {chain = [{kind = "pad", axis = 0, before = 0, after = 0, fill = "zero"}]} : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

// expected-error: geometry lacks the field 'pads_after'
!x = tensor<1x1x8xf32>
func.func @main(%x: !x, %w: tensor<1x1x1xf32>) {
  %0 = "rock.conv"(%x, %w) {geometry = {strides = [1], dilations = [1], pads_before = [0]}}
      : (!x, tensor<1x1x1xf32>) -> !x
  return
}

// -----

// expected-error: geometry has an unknown field 'stride'
!x = tensor<1x1x8xf32>
func.func @main(%x: !x, %w: tensor<1x1x1xf32>) {
  %0 = "rock.conv"(%x, %w) {geometry = {stride = [1], dilations = [1], pads_before = [0], pads_after = [0]}}
      : (!x, tensor<1x1x1xf32>) -> !x
  return
}

// -----

// expected-error: must each have an entry for each axis
!x = tensor<1x1x8xf32>
func.func @main(%x: !x, %w: tensor<1x1x1xf32>) {
  %0 = "rock.conv"(%x, %w) {geometry = {strides = [1], dilations = [], pads_before = [0], pads_after = [0]}}
      : (!x, tensor<1x1x1xf32>) -> !x
  return
}

// -----

// expected-error: strides, dilations and groups must be at least 1
!x = tensor<1x1x8xf32>
func.func @main(%x: !x, %w: tensor<1x1x1xf32>) {
  %0 = "rock.conv"(%x, %w) {geometry = {strides = [0], dilations = [1], pads_before = [0], pads_after = [0]}}
      : (!x, tensor<1x1x1xf32>) -> !x
  return
}

// -----

// expected-error: rock.input: interface lacks the field 'layout'
func.func @main() {
  %0 = "rock.input"() {name = "x", interface = {shape = [8]}} : () -> tensor<8xf32>
  return
}

// -----

// expected-error: strategy must be one of 'auto', 'batch', 'grid', 'step', not 'fast'
!weights = tensor<1x1x8x1x8xf32>
!state = tensor<2x1x1x8xf32>
!sequence = tensor<3x2x1x1x8xf32>
!units = tensor<1x8xf32>
func.func @main(%w: !weights, %start: !state, %x: !sequence) {
  %0:2 = "rock.rnn"(%w, %start, %x) ({
  ^step(%h: !units, %x_t: !units):
    %p = "rock.product"(%h) {weights = 0} : (!units) -> !units
    gpu.yield %p, %p : !units, !units
  }) {reverse = [false], strategy = "fast",
      operandSegmentSizes = array<i32: 1, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0, 1, 0, 0, 0>}
      : (!weights, !state, !sequence) -> (!state, !sequence)
  return
}

// -----

// expected-error: reuses[0] must have 2 items, not 1
!weights = tensor<1x1x8x1x8xf32>
!state = tensor<2x1x1x8xf32>
!sequence = tensor<3x2x1x1x8xf32>
!units = tensor<1x8xf32>
func.func @main(%w: !weights, %start: !state, %x: !sequence) {
  %0:2 = "rock.rnn"(%w, %start, %x) ({
  ^step(%h: !units, %x_t: !units):
    %p = "rock.product"(%h) {weights = 0} : (!units) -> !units
    gpu.yield %p, %p : !units, !units
  }) {reverse = [false], reuses = [[0]],
      operandSegmentSizes = array<i32: 1, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0, 1, 0, 0, 0>}
      : (!weights, !state, !sequence) -> (!state, !sequence)
  return
}

// -----

// expected-error: reuses names sequence 0 and output 5, and lacks one
!weights = tensor<1x1x8x1x8xf32>
!state = tensor<2x1x1x8xf32>
!sequence = tensor<3x2x1x1x8xf32>
!units = tensor<1x8xf32>
func.func @main(%w: !weights, %start: !state, %x: !sequence) {
  %0:2 = "rock.rnn"(%w, %start, %x) ({
  ^step(%h: !units, %x_t: !units):
    %p = "rock.product"(%h) {weights = 0} : (!units) -> !units
    gpu.yield %p, %p : !units, !units
  }) {reverse = [false], reuses = [[0, 5]],
      operandSegmentSizes = array<i32: 1, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0, 1, 0, 0, 0>}
      : (!weights, !state, !sequence) -> (!state, !sequence)
  return
}

// -----

// expected-error: a product names weights that it lacks
!weights = tensor<1x1x8x1x8xf32>
!state = tensor<2x1x1x8xf32>
!sequence = tensor<3x2x1x1x8xf32>
!units = tensor<1x8xf32>
func.func @main(%w: !weights, %start: !state, %x: !sequence) {
  %0:2 = "rock.rnn"(%w, %start, %x) ({
  ^step(%h: !units, %x_t: !units):
    %p = "rock.product"(%h) {weights = 1} : (!units) -> !units
    gpu.yield %p, %p : !units, !units
  }) {reverse = [false],
      operandSegmentSizes = array<i32: 1, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0, 1, 0, 0, 0>}
      : (!weights, !state, !sequence) -> (!state, !sequence)
  return
}

// -----

// expected-error: the cell has 1 values where the op has 2
!weights = tensor<1x1x8x1x8xf32>
!state = tensor<2x1x1x8xf32>
!sequence = tensor<3x2x1x1x8xf32>
!units = tensor<1x8xf32>
func.func @main(%w: !weights, %start: !state, %x: !sequence) {
  %0:2 = "rock.rnn"(%w, %start, %x) ({
  ^step(%h: !units, %x_t: !units):
    %p = "rock.product"(%h) {weights = 0} : (!units) -> !units
    gpu.yield %p : !units
  }) {reverse = [false],
      operandSegmentSizes = array<i32: 1, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0, 1, 0, 0, 0>}
      : (!weights, !state, !sequence) -> (!state, !sequence)
  return
}

// -----

// expected-error: a weight is (1, 1, 8, 1, 4), but should be (1, 1, 8, 1, 8)
!weights = tensor<1x1x8x1x4xf32>
!state = tensor<2x1x1x8xf32>
!sequence = tensor<3x2x1x1x8xf32>
!units = tensor<1x8xf32>
func.func @main(%w: !weights, %start: !state, %x: !sequence) {
  %0:2 = "rock.rnn"(%w, %start, %x) ({
  ^step(%h: !units, %x_t: !units):
    %p = "rock.product"(%h) {weights = 0} : (!units) -> !units
    gpu.yield %p, %p : !units, !units
  }) {reverse = [false],
      operandSegmentSizes = array<i32: 1, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0, 1, 0, 0, 0>}
      : (!weights, !state, !sequence) -> (!state, !sequence)
  return
}

// -----

// expected-error: builtin.module: unknown attribute 'rock.target'
module attributes {rock.target = "gfx942"} {
  func.func @main() { return }
}

// -----

// expected-error: rock.options lacks the field 'target'
module attributes {rock.options = {allow_tf32 = true}} {
  func.func @main() { return }
}

// -----

// expected-error: unknown target 'gfx943' (did you mean 'gfx94
module attributes {rock.options = {target = "gfx943"}} {
  func.func @main() { return }
}

// -----

// expected-error: unknown solver 'quick'
module attributes {rock.options = {target = "gfx942", solver = "quick"}} {
  func.func @main() { return }
}

// -----

// expected-error: it must have a body of one block
func.func private @kernel()

// -----

// expected-error: a kernel needs the attribute `fused`, and a rock.store
func.func private @kernel() attributes {fused = []} { return }

// -----

// expected-error: func.func: unknown attribute 'tiles'
!square = tensor<1x8x8xf16>
module attributes {rock.options = {target = "gfx942"}} {
  func.func private @kernel(%a: !square, %c: !square) attributes {fused = [], tiles = {}} {
    %0 = "rock.gemm"(%a, %a) {precision = "f16"} : (!square, !square) -> !square
    "rock.store"(%0, %c) {space = []} : (!square, !square) -> ()
    return
  }
}

// -----

// expected-error: rock.gemm: in a kernel, it needs the attribute `precision`
!square = tensor<1x8x8xf16>
module attributes {rock.options = {target = "gfx942"}} {
  func.func private @kernel(%a: !square, %c: !square) attributes {fused = []} {
    %0 = "rock.gemm"(%a, %a) : (!square, !square) -> !square
    "rock.store"(%0, %c) {space = []} : (!square, !square) -> ()
    return
  }
}

// -----

// expected-error: config lacks the field 'waves_n'
!square = tensor<1x8x8xf16>
module attributes {rock.options = {target = "gfx942"}} {
  func.func private @kernel(%a: !square, %c: !square) attributes {fused = [], plan = {order = [0, 1, 2], swapped = false},
      config = {block_m = 32, block_n = 32, block_k = 32, waves_m = 2}} {
    %0 = "rock.gemm"(%a, %a) {precision = "f16"} : (!square, !square) -> !square
    "rock.store"(%0, %c) {space = []} : (!square, !square) -> ()
    return
  }
}

// -----

// expected-error: a GEMM's `config` and `plan` go together
!square = tensor<1x8x8xf16>
module attributes {rock.options = {target = "gfx942"}} {
  func.func private @kernel(%a: !square, %c: !square) attributes {fused = [],
      plan = {order = [0, 1, 2], swapped = false}} {
    %0 = "rock.gemm"(%a, %a) {precision = "f16"} : (!square, !square) -> !square
    "rock.store"(%0, %c) {space = []} : (!square, !square) -> ()
    return
  }
}

// -----

// expected-error: no main loop on gfx942 takes GemmConfig(block_m=7
!square = tensor<1x8x8xf16>
module attributes {rock.options = {target = "gfx942"}} {
  func.func private @kernel(%a: !square, %c: !square) attributes {fused = [], plan = {order = [0, 1, 2], swapped = false},
      config = {block_m = 7, block_n = 32, block_k = 32, waves_m = 2, waves_n = 2}} {
    %0 = "rock.gemm"(%a, %a) {precision = "f16"} : (!square, !square) -> !square
    "rock.store"(%0, %c) {space = []} : (!square, !square) -> ()
    return
  }
}

// -----

// expected-error: gpu.module: rock.launch lacks the field 'threads'
gpu.module @device attributes {rock.launch = {name = "kernel"}} {}

// -----

// expected-error: rock.alternative: it follows no call
func.func @main() {
  "rock.alternative"() ({ gpu.yield }) {when = [{name = "no_room"}]} : () -> ()
  return
}

// -----

// expected-error: when[0].name must be one of
func.func @main() {
  "rock.alternative"() ({ gpu.yield }) {when = [{name = "rain"}]} : () -> ()
  return
}

// -----

// expected-error: kind sum cannot take 2 operands
func.func @main(%x: tensor<8xf32>) {
  %0 = "rock.reduce"(%x, %x) {kind = "sum", axes = 1} : (tensor<8xf32>, tensor<8xf32>) -> tensor<f32>
  return
}

// -----

// expected-error: kind pivot is for f32
func.func @main(%x: tensor<8xf16>) {
  %0 = "rock.reduce"(%x) {kind = "pivot", axes = 1} : (tensor<8xf16>) -> tensor<f16>
  return
}

// -----

// expected-error: tensor<8xf80> has an unknown element type
func.func @main(%x: tensor<8xf80>) {
  %0 = "rock.copy"(%x) : (tensor<8xf80>) -> tensor<8xf80>
  return
}

// -----

// expected-error: has a size that is neither a number nor a symbol
func.func @main(%x: tensor<?xf32>) {
  %0 = "rock.copy"(%x) : (tensor<?xf32>) -> tensor<?xf32>
  return
}

// -----

// expected-error: gemm_config lacks the field 'block_k'
module attributes {rock.options = {target = "gfx942", gemm_config = [32, 32]}} {
  func.func @main() { return }
}

// -----

// expected-error: plan.order (0, 0) is no order of 0, 1 and 2
!square = tensor<1x8x8xf16>
module attributes {rock.options = {target = "gfx942"}} {
  func.func private @kernel(%a: !square, %c: !square) attributes {fused = [], plan = {order = [0, 0], swapped = false},
      config = {block_m = 32, block_n = 32, block_k = 32, waves_m = 2, waves_n = 2}} {
    %0 = "rock.gemm"(%a, %a) {precision = "f16"} : (!square, !square) -> !square
    "rock.store"(%0, %c) {space = []} : (!square, !square) -> ()
    return
  }
}

// -----

// expected-error: gfx942 cannot multiply i16
!square = tensor<1x8x8xi16>
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main(%a: !square) {
    %0 = "rock.gemm"(%a, %a) : (!square, !square) -> !square
    return
  }
}

// -----

// expected-error: line 5: rock.transform:
func.func @main(%x: tensor<8xf32>) {
  %0 = "rock.transform"(%x) {chain = [{kind = "embed", axis = 0, sizes = [8], strides = []}]}
      : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

// expected-error: rock.scatter: the shape of the rows is (1, 5), but should be (1, 4)
func.func @main(%values: tensor<1x4x8xf32>, %rows: tensor<1x5xi32>) {
  %0 = "rock.scatter"(%values, %rows) {kind = "sum"} : (tensor<1x4x8xf32>, tensor<1x5xi32>) -> tensor<1x9x8xf32>
  return
}

// -----

// expected-error: rock.segment_reduce: the result is (1, 9, 8), but should be (1, 5, 8)
func.func @main(%source: tensor<1x4x8xf32>, %edges: tensor<1x5xi32>) {
  %0 = "rock.segment_reduce"(%source, %edges, %edges) {kind = "sum"}
    : (tensor<1x4x8xf32>, tensor<1x5xi32>, tensor<1x5xi32>) -> tensor<1x9x8xf32>
  return
}

// -----

// expected-error: rock.search: the rows (1, 4) must have 2 axes, and the result be of i32
func.func @main(%rows: tensor<1x4xi64>) {
  %0 = "rock.search"(%rows, %rows) : (tensor<1x4xi64>, tensor<1x4xi64>) -> tensor<1x4xi64>
  return
}

// -----

// expected-error: rock.trellis: the emissions must have 3 axes, the skips be of i1, and the rest of f32
func.func @main(%emissions: tensor<2x9x5xf32>, %start: tensor<2x5xf32>) {
  %0 = "rock.trellis"(%emissions, %start, %start)
    : (tensor<2x9x5xf32>, tensor<2x5xf32>, tensor<2x5xf32>) -> tensor<2x9x5xf32>
  return
}

// -----

// expected-error: rock.trellis: the shape of a row of states is (2, 4), but should be (2, 5)
func.func @main(%emissions: tensor<2x9x5xf32>, %skips: tensor<2x5xi1>, %start: tensor<2x4xf32>) {
  %0 = "rock.trellis"(%emissions, %skips, %start)
    : (tensor<2x9x5xf32>, tensor<2x5xi1>, tensor<2x4xf32>) -> tensor<2x9x5xf32>
  return
}

// -----

// expected-error: rock.histogram: the tile of 100 words is no multiple of 256
func.func @main(%words: tensor<1x400xi64>) {
  %0 = "rock.histogram"(%words) {shift = 0, tile = 100} : (tensor<1x400xi64>) -> tensor<1x4x256xi32>
  return
}

// -----

// expected-error: rock.suppress: it takes f32 boxes, i32 counts and f32 thresholds to a matrix of i32
func.func @main(%boxes: tensor<2x9x4xf32>, %counts: tensor<2xi32>) {
  %0 = "rock.suppress"(%boxes, %counts, %counts)
    : (tensor<2x9x4xf32>, tensor<2xi32>, tensor<2xi32>) -> tensor<2x5xi32>
  return
}

// -----

// expected-error: a kernel may call only GEMMs with the attribute `link`
!square = tensor<1x8x8xf16>
module attributes {rock.options = {target = "gfx942"}} {
  func.func private @chain(%a: !square, %c: !square) attributes {fused = []} {
    func.call @kernel(%a, %c) : (!square, !square) -> ()
    return
  }
  func.func private @kernel(%a: !square, %c: !square) attributes {fused = []} {
    %0 = "rock.gemm"(%a, %a) {precision = "f16"} : (!square, !square) -> !square
    "rock.store"(%0, %c) {space = []} : (!square, !square) -> ()
    return
  }
}

// -----

// expected-error: `configs` needs one config for each call
!square = tensor<1x8x8xf16>
module attributes {rock.options = {target = "gfx942"}} {
  func.func private @chain(%a: !square, %c: !square) attributes {fused = [], configs = []} {
    func.call @link(%a, %c) : (!square, !square) -> ()
    return
  }
  func.func private @link(%a: !square, %c: !square) attributes {fused = [], link = true} {
    %0 = "rock.gemm"(%a, %a) {precision = "f16"} : (!square, !square) -> !square
    "rock.store"(%0, %c) {space = []} : (!square, !square) -> ()
    return
  }
}
