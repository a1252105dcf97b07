// Rewrites CUDA C++ as C++ for `device.h`. Line numbers are preserved, so diagnostics refer to the original source.
#include <algorithm>

#include "driver.h"

namespace simulator {

using std::string;

struct Opcode {
    const char* name;
    int min_capability;
};
// `runtime.h` declares a function for each.
static const Opcode OPCODES[] = {
    {"lop3.b32", 50},
    {"ex2.approx.ftz.f32", 20},
    {"cvt.f32.f16", 20},
    {"cvt.rn.f16.f32", 20},
    {"cvt.rn.f16x2.f32", 80},
    {"cvt.rn.bf16x2.f32", 80},
    {"sub.f16x2", 53},
    {"fma.rn.bf16x2", 80},
    {"mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32", 75},
    {"mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32", 80},
    {"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", 80},
    {"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", 80},
    {"ldmatrix.sync.aligned.m8n8.x4.shared.b16", 75},
    {"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", 75},
    {"cp.async.cg.shared.global", 80},
    {"cp.async.commit_group", 80},
    {"cp.async.wait_group", 80},
    {"griddepcontrol.wait", 90},
    {"griddepcontrol.launch_dependents", 90},
};

static bool is_identifier_character(char character) {
    return isalnum(static_cast<unsigned char>(character)) || character == '_';
}

static size_t find_word(const string& text, const string& word, size_t start) {
    for (; (start = text.find(word, start)) != string::npos; start++)
        if ((start == 0 || !is_identifier_character(text[start - 1])) &&
            !is_identifier_character(text[start + word.size()]))
            break;
    return start;
}

// Returns the index of the quote that closes the string literal at `start`.
static size_t find_closing_quote(const string& text, size_t start) {
    size_t index = start + 1;
    while (index < text.size() && text[index] != '"') index += text[index] == '\\' ? 2 : 1;
    return std::min(index, text.size());
}

static size_t find_closing_parenthesis(const string& text, size_t start) {
    for (size_t index = start, depth = 0; index < text.size(); index++) {
        if (text[index] == '"')
            index = find_closing_quote(text, index);
        else if (text[index] == '(')
            depth++;
        else if (text[index] == ')' && --depth == 0)
            return index;
    }
    return text.size();
}

// Returns the identifier that precedes `end`, and moves `end` to its start.
static string take_previous_identifier(const string& text, size_t& end) {
    while (end > 0 && !is_identifier_character(text[end - 1])) end--;
    size_t identifier_end = end;
    while (end > 0 && is_identifier_character(text[end - 1])) end--;
    return text.substr(end, identifier_end - end);
}

static string remove_comments(string text) {
    for (size_t index = 0; index < text.size(); index++) {
        if (text[index] == '"') {
            index = find_closing_quote(text, index);
        } else if (text[index] == '/' && (text[index + 1] == '/' || text[index + 1] == '*')) {
            bool is_block = text[index + 1] == '*';
            size_t end = text.find(is_block ? "*/" : "\n", index + 2);
            end = end == string::npos ? text.size() : end + (is_block ? 2 : 0);
            std::replace_if(&text[index], &text[end], [](char character) { return character != '\n'; }, ' ');
            index = end - 1;
        }
    }
    return text;
}

std::vector<KernelSignature> find_kernels(const string& source) {
    string text = remove_comments(source);
    std::vector<KernelSignature> kernels;
    for (size_t start = 0; (start = find_word(text, "__global__", start)) != string::npos;) {
        KernelSignature kernel = {"", MAX_THREAD_COUNT};
        while ((start = text.find('(', start)) != string::npos) {
            size_t name_end = start;
            kernel.name = take_previous_identifier(text, name_end);
            if (kernel.name != "__launch_bounds__") break;
            kernel.max_thread_count = std::min<size_t>(strtoul(&text[start + 1], nullptr, 0), MAX_THREAD_COUNT);
            start = find_closing_parenthesis(text, start);
        }
        kernels.push_back(kernel);
    }
    return kernels;
}

struct AsmStatement {
    string instructions;
    std::vector<string> operands;
};

// Parses the text between the parentheses of an `asm` statement.
static AsmStatement parse_asm(const string& text) {
    AsmStatement statement;
    bool is_in_template = true;
    for (size_t index = 0; index < text.size(); index++) {
        if (text[index] == ':') {
            is_in_template = false;
        } else if (text[index] == '"') {
            size_t end = find_closing_quote(text, index);
            for (index++; is_in_template && index < end; index++)
                statement.instructions += text[index] == '\\' ? (index++, ' ') : text[index];
            index = end;
        } else if (text[index] == '(') {
            size_t end = find_closing_parenthesis(text, index);
            string& operand = statement.operands.emplace_back(text.substr(index, end + 1 - index));
            std::replace(operand.begin(), operand.end(), '\n', ' ');
            index = end;
        }
    }
    return statement;
}

static std::vector<string> split_text(const string& text, const char* separators) {
    std::vector<string> parts;
    for (size_t start, end = 0; (start = text.find_first_not_of(separators, end)) != string::npos;) {
        end = text.find_first_of(separators, start);
        parts.push_back(text.substr(start, end - start));
    }
    return parts;
}

// Returns the call for one instruction, or sets `error`.
static string translate_instruction(const string& instruction, const std::vector<string>& operands, int capability,
                                    string& error) {
    std::vector<string> tokens = split_text(instruction, " ,{}[]");
    if (tokens.empty()) return "";
    string name = tokens[0], arguments;
    auto opcode =
        std::find_if(std::begin(OPCODES), std::end(OPCODES), [&](const Opcode& opcode) { return name == opcode.name; });
    if (opcode == std::end(OPCODES)) return error = "unknown PTX opcode " + name, "";
    if (capability < opcode->min_capability)
        return error = name + " requires sm_" + std::to_string(opcode->min_capability), "";
    for (size_t index = 1; index < tokens.size(); index++) {
        const string& token = tokens[index];
        bool is_placeholder = token[0] == '%';
        char* end;
        size_t number = strtoul(token.c_str() + is_placeholder, &end, 0);
        if (*end || (is_placeholder && number >= operands.size()))
            return error = "unsupported operand " + token + " of " + name, "";
        arguments += (index > 1 ? ", " : "") + (is_placeholder ? operands[number] : token);
    }
    std::replace(name.begin(), name.end(), '.', '_');
    return "simulator::ptx::" + name + "(" + arguments + "), ";
}

static void replace_keeping_lines(string& text, size_t start, size_t end, string replacement) {
    replacement.append(std::count(&text[start], &text[end], '\n'), '\n');
    text.replace(start, end - start, replacement);
}

// A rejected instruction becomes a call to a function with the `error` attribute, which fails only in code that is
// used. Returns the declarations of those functions.
static string translate_asm_statements(string& text, int capability) {
    string declarations;
    for (size_t start = 0; (start = find_word(text, "asm", start)) != string::npos; start++) {
        size_t open = text.find('(', start), close = find_closing_parenthesis(text, open);
        if (close == text.size()) break;
        AsmStatement statement = parse_asm(text.substr(open + 1, close - open - 1));
        string calls, error;
        for (const string& instruction : split_text(statement.instructions, ";"))
            calls += translate_instruction(instruction, statement.operands, capability, error);
        if (!error.empty()) {
            string function = "simulator_reject_" + std::to_string(start) + "()";
            declarations += "void " + function + " __attribute__((error(\"" + error + "\")));\n";
            calls = function + ", ";
        }
        replace_keeping_lines(text, start, close + 1, calls + "void()");
    }
    return declarations;
}

// Replaces `extern __shared__ TYPE NAME[]` with a pointer to the block's shared memory.
static void translate_shared_declarations(string& text) {
    for (size_t start = 0; (start = text.find("extern __shared__", start)) != string::npos; start++) {
        size_t end = text.find(';', start);
        if (end == string::npos) break;
        size_t cursor = end;
        string name = take_previous_identifier(text, cursor), type = take_previous_identifier(text, cursor);
        replace_keeping_lines(text, start, end,
                              type + "* const " + name + " = (" + type + "*)simulator::shared_memory");
    }
}

string translate_source(const string& source, int capability) {
    string text = remove_comments(source);
    string header =
        "#define __CUDA_ARCH__ " + std::to_string(capability * 10) + "\n" + translate_asm_statements(text, capability);
    translate_shared_declarations(text);
    for (const KernelSignature& kernel : find_kernels(source))
        text +=
            "\nextern \"C\" __attribute__((visibility(\"default\"))) const simulator::KernelDescriptor "
            "simulator_kernel_" +
            kernel.name + " = simulator::KernelAdapter<&::" + kernel.name + ">::descriptor;";
    return header + "#line 1 \"kernel.cu\"\n" + text + "\n";
}

}  // namespace simulator
