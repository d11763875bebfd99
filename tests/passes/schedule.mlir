// RUN: rockfuse opt %s --pass schedule | FileCheck %s

// The result is stored transposed, so a and b change places. The GEMM takes its tuned tiles, which
// were stored before a config had `instruction_m` and `main_loop`.

// CHECK-LABEL: @matmul
// CHECK-SAME: config = {block_k = 32 : i64, block_m = 32 : i64, block_n = 32 : i64, instruction_m = 0
// CHECK-SAME: swapped = true

!square = tensor<1x64x64xf16>
#transpose = [{kind = "permute", order = [0, 2, 1]}]
#tuned = {block_m = 32, block_n = 32, block_k = 32, waves_m = 2, waves_n = 2, stages = 1, split_k = 1}
module attributes {rock.options = {target = "gfx942"}} {
  func.func private @matmul(%a: !square, %c: !square) attributes {fused = ["matmul"]} {
    %0 = "rock.gemm"(%a, %a) {precision = "f16", tiles = #tuned} : (!square, !square) -> !square
    %1 = "rock.transform"(%0) {chain = #transpose} : (!square) -> !square
    "rock.store"(%1, %c) {space = #transpose} : (!square, !square) -> ()
    return
  }
}

// -----

// Neighbouring lanes share a long row, so that their loads coalesce.

// CHECK-LABEL: @sum
// CHECK-SAME: lanes_reduce = true

module attributes {rock.options = {target = "gfx942"}} {
  func.func private @sum(%x: tensor<8x4096xf32>, %y: tensor<8xf32>) attributes {fused = ["sum"]} {
    %0 = "rock.reduce"(%x) {kind = "sum", axes = 1} : (tensor<8x4096xf32>) -> tensor<8xf32>
    "rock.store"(%0, %y) {space = []} : (tensor<8xf32>, tensor<8xf32>) -> ()
    return
  }
}
