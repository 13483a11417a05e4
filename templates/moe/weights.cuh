// The streaming product of the routed experts and, if there is one, of the shared expert, whose format is its own.
/*% include "matmul/common.cuh" %*/

/*% for name, plan in (("routed", plan), ("shared_expert", plan.shared)) if plan %*/
/*% set is_nested = true %*/
namespace {{ name }} {
/*% include "matmul/weight.cuh" %*/
/*% include "matmul/stream.cuh" %*/
}

/*% endfor %*/
using namespace routed;
