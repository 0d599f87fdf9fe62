"""The final committed answer, outside the thinking, against the reference. The labels are model-labelled."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.reward_types import RewardContext, RewardInput, RewardSpec
from megarl.rewards.answer_extraction import final_answer
from megarl.rewards.builtin import BuiltInReward

# Each line is the score, the response and the reference. ⏎ is a line break.
CASES = r"""
1 | 48/2 = 24, so 48+24 = 72⏎#### 72 | Half is <<48/2=24>>24.⏎#### 72
0 | The answer is 73. | #### 72
1 | #### Step 1⏎We get a total of $\boxed{1,200}$ apples in the basket. | 1200
1 | #### 72⏎I hope that these 2 steps help. | 72
0 | #### Step 1 | 1
1 | #### Final Answer⏎72 | 72
1 | It is \boxed{0.5} | So we get $\boxed{\frac{1}{2}}$.
1 | \boxed{\frac{2}{4}} | 0.5
1 | \boxed{1+x} | x+1
1 | \boxed{-3} | -3
0 | \boxed{3} | -3
1 | $\boxed 7$ | 7
1 | \boxed{\boxed{7}} | 7
0 |  | 0

1 | First \boxed{40}. Wait, I forgot the tax: \boxed{44} | 44
0 | First \boxed{40}. Wait, I forgot the tax: \boxed{44} | 40
1 | \boxed{40}, or rather \boxed{44} | 44
1 | \boxed{40}. No: \boxed{44} | 44
1 | $$\boxed{40}$$⏎⏎$$\boxed{44}$$ | 44
1 | \boxed{40} is wrong. The answer is 44. | 44
0 | \boxed{40} is wrong. The answer is 44. | 40
1 | The final answer is 40. I hope it is right. Wait: \boxed{44} | 44
1 | The answer is 40. Wait, I forgot the tax, so it comes to 44. | 44
1 | Answer: 40⏎Hmm, no.⏎Answer: 44 | 44
1 | <answer>40</answer> no <answer>44</answer> | 44
0 | <answer>44</answer> no, \boxed{40} | 44
1 | \boxed{44}⏎Check: 44 - 4 = 40. | 44
1 | \boxed{44}. The answer is consistent with all 3 checks. | 44
1 | \boxed{44}. The answer is correct. | 44
1 | \boxed{44}. If the answer is 40, the tax is missing. | 44
1 | \boxed{44}, and so \boxed{44} | 44
1 | \boxed{44}, which I put in \boxed{} | 44
0 | So it is \boxed{44 | 44
0 | \boxed{40} or \boxed{44} | 44
0 | \boxed{40}, \boxed{44} | 44
0 | It could be \boxed{40} or it could be \boxed{44}. | 44
0 | \boxed{40 \text{ or } 44} | 44
0 | \boxed{40, 44} | 40
0 | The answer is 40 or 44. | 40
0 | The answer is 40. Or maybe 44. | 40
0 | It is either 40 or 44. | 44
0 | <answer>40 ml or 44 ml</answer> | 40
0 | <answer>41 42 43 44</answer> | 44
0 | The answer is not 44. | 44
1 | It is 44, not 40. | 44
1 | \boxed{0.5} or \boxed{\frac12} | 1/2

0 | <think>Is it 30? Or 36, since | 36
0 | <think>It is \boxed{36}. Let me check | 36
0 | <think>\boxed{36}</think> | 36
0 | <think><answer>36</answer></think>I do not know. | 36
0 | It is \boxed{36}</think>It is 30. | 36
1 | Maybe \boxed{30}</think>It is 36. | 36
1 | [THINK]\boxed{30}[/THINK]36 | 36
1 | <think>7?</think><answer>\sqrt{4}x</answer> | 2x
1 | <think>5</think><answer>It is 18 dollars.</answer> | 18.0

1 | So we are done.⏎Answer: \frac{\sqrt{3}}{4} | \frac{\sqrt{3}}{4}
0 | So we are done.⏎Answer: \frac{\sqrt{3}}{4} | 4
1 | **Answer:** $\dfrac{\sqrt3}{4}$. | \frac{\sqrt{3}}{4}
1 | **Final Answer**⏎\[⏎3\sqrt{13}⏎\] | 3\sqrt{13}
0 | Answer: 3\sqrt{13} | 3
1 | Answer: sqrt(3)/4 | \frac{\sqrt{3}}{4}
1 | Answer: √3/4 | \frac{\sqrt{3}}{4}
1 | Answer: 2pi | 2\pi
0 | Answer: 2 pi | 2
1 | Answer: \pi | \pi
1 | Answer: (3, pi/2) | \left( 3, \frac{\pi}{2} \right)
1 | Answer: \left( 3, \frac{\pi}{2} \right) | (3,\frac\pi2)
0 | Answer: (2, 1) | (1,2)
1 | Answer: -q + p | p - q
1 | Answer: 6 - 5i | -5i + 6
1 | Answer: x^2 + 2xy + y^2 | (x+y)^2
1 | Answer: ab + c | c + ba
1 | Answer: (-\infty, 2) \cup (3, \infty) | (3,\infty)\cup(-\infty,2)
0 | Answer: [2, 5) | (2,5)
1 | Answer: 2 < x < 5 | (2,5)
1 | Answer: x \in [-2, 7] | [-2,7]
1 | Answer: \begin{pmatrix} 1/2 \\ 3 \end{pmatrix} | \begin{pmatrix} \frac12 \\ 3 \end{pmatrix}
1 | Answer: y = 3 + 2x | y = 2x + 3
1 | Answer: 1 + \sqrt{2}, 1 - \sqrt{2} | 1 \pm \sqrt{2}
1 | Answer: 5 | x=5
1 | Answer: x = 5 | 5
0 | Answer: y = 5 | x=5
1 | Answer: 90 | 90^\circ
1 | Answer: 90° | 90
1 | Answer: 10080 | 10,\!080
1 | Answer: $18.90 | \$18.90
1 | Answer: 1 4/5 | 1\frac{4}{5}
1 | Answer: 1.8 | 1\frac{4}{5}
1 | Answer: 4:30 PM | \text{4:30 p.m.}
1 | Answer: 52_8 | 52_{8}
1 | Answer: 18⏎⏎That took 3 steps. | 18
1 | Answer: 18 (9 + 9) | 18
1 | Answer: 18 dollars for 3 days | 18
1 | Answer: She has 3 bags. Each holds 6.⏎So she has 18 apples. | 18
1 | Answer:⏎1. Add 9 and 9.⏎2. That makes 18. | 18
1 | The answer is \frac{14}{3}. | 14/3
1 | The answer is **18**, because 9 is half of it. | 18
1 | 所以答案是18。 | 18

0 | \boxed{2 \times 10^{-12}} | 9e-15
1 | \boxed{9 \times 10^{-15}} | 9e-15
1 | \boxed{9.0e-15} | 9 \cdot 10^{-15}
1 | <answer>9 × 10⁻¹⁵ m</answer> | 0.000000000000009
0 | \boxed{0} | 9e-15
0 | \boxed{0.0000002} | 0.0000001
0 | \boxed{0.0000001} | 0
0 | \boxed{6.627e-34} | 6.626e-34
1 | \boxed{10^{-6}} | 1e-6
1 | \boxed{6.02 \times 10^{23}} | 6.02e23
0 | \boxed{1000001} | 1000000
0 | \boxed{15511210043330985984000001} | 15511210043330985984000000
0 | \boxed{(2e-12, 1)} | (9e-15, 1)
0 | \boxed{0.00000002} | \frac{\pi}{10^{9}}
0 | \boxed{2^{-100}} | 2^{-99}
1 | \boxed{0.333333} | \frac13
0 | \boxed{0.33} | \frac13
1 | \boxed{0.\overline{3}} | \frac13
1 | \boxed{\sqrt{2}} | 1.414214
1 | \boxed{1.414214} | \sqrt{2}
1 | \boxed{\frac{1}{3} \approx 0.33} | \frac13
0 | \boxed{3 \approx 5} | 3
1 | \boxed{25\%} | 0.25
1 | \boxed{25} | 25\%
1 | It rose by 25%. | 25

1 | <answer>even</answer> | \text{even}
1 | \boxed{\text{Even}} | even
1 | Answer: Evelyn. | \text{Evelyn}
1 | <answer>The function is even.</answer> | \text{even}
1 | So the answer is an ellipse. | \text{ellipse}
0 | <answer>odd</answer> | \text{even}
0 | <answer>neve</answer> | even
0 | <answer>not even</answer> | \text{even}
0 | <answer>It is odd or it is even</answer> | \text{even}
0 | <answer>even, odd</answer> | \text{even}
1 | Answer: Yes, it converges. | yes
0 | Answer: on | no
1 | Answer: C | \text{(C)}
1 | The answer is (C). | C
1 | \boxed{\textbf{(C)}\ 12} | C
1 | \boxed{\textbf{(C)}\ 12} | 12
1 | \boxed{12} | \boxed{\textbf{(C) } 12}
0 | Answer: B | \text{(C)}
0 | Answer: (C) or (D) | C

1 | <answer>45 ml</answer> | 45
1 | <answer>45ml</answer> | 45
1 | <answer>45 m</answer> | 45
1 | <answer>45 km/h</answer> | 45
1 | <answer>45 cm^2</answer> | 45
1 | <answer>45 m²</answer> | 45
1 | <answer>9.8 m/s^2</answer> | 9.8
1 | <answer>45 °C</answer> | 45
1 | <answer>$1,045.00</answer> | 1045
1 | <answer>-$45</answer> | -45
1 | <answer>3/4 cup</answer> | 0.75
1 | \boxed{45\,\mathrm{mL}} | 45
1 | \boxed{45 \text{ square feet}} | 45
1 | \boxed{45 apples} | 45
1 | \boxed{45} | 45 \text{ cm}^2
1 | \boxed{45} | 45 ml
1 | \boxed{2\sqrt{3} \text{ cm}} | \sqrt{12}
0 | <answer>46 ml</answer> | 45
0 | <answer>45x</answer> | 45
0 | <answer>45 xy</answer> | 45
0 | <answer>45 thousand</answer> | 45
1 | <answer>4.5 million</answer> | 4500000
0 | <answer>45 or more</answer> | 45
0 | <answer>2 hours 30 minutes</answer> | 2

0 | \boxed{5} | The roots are $\boxed{2}$ and $\boxed{5}$.
0 | \boxed{2} | The roots are $\boxed{2}$ and $\boxed{5}$.
1 | \boxed{5, 2} | The roots are $\boxed{2}$ and $\boxed{5}$.
1 | $x = \boxed{5}$ or $x = \boxed{2}$ | The roots are $\boxed{2}$ and $\boxed{5}$.
1 | One is \boxed{5}.⏎The other is \boxed{2}. | The roots are $\boxed{2}$ and $\boxed{5}$.
1 | Answer: x = 2 or x = 5 | The roots are $\boxed{2}$ and $\boxed{5}$.
1 | The roots are 2 and 5. | 2, 5
0 | \boxed{2, 5, 7} | The roots are $\boxed{2}$ and $\boxed{5}$.
0 | \boxed{5} | One root is $\boxed{2}$. Dividing it out leaves $\boxed{5}$.
1 | \boxed{5} | So it is $\boxed{5}$. To check, $\boxed{5}$ fits.
1 | \boxed{\{1,2,3\}} | 3, 2, 1
1 | \boxed{5} | We add 2 and 3. The sum is $5$.

0 | What is $\binom{6}{2}$? | 15
0 | Compute $\binom{6}{2}$. | 15
0 | Simplify $\sqrt{8}$. | 2\sqrt{2}
0 | Tom has 15 pens and loses none. How many has he now? | 15
0 | Is it 15? | 15
1 | What is $\binom{6}{2}$? It is 15. | 15
1 | She has 15 pens. Can I help with anything else? | 15
1 | On day 3, 15 pens remain. | 15
1 | It costs $5 for one and $15 for three. | 15
1 | So she makes 5 * 3 = $15 every day. | 15
1 | The total is **15**! | 15
1 | In all 120 feet + 160 feet = 280 feet | 280
1 | The difference is 3,450 – 3,350 = $100 | 100
1 | So there are 124 camels and 180 - 124 = 56 dromedaries. | 56
1 | 3 + 2 = 5 | 5
1 | 5 | 5

0 | 3 + 2 is a simple sum | 5
0 | \boxed{3 + 2} | 5
0 | \boxed{10/2} | 5
0 | \boxed{4!} | 24
0 | \boxed{2^{5}} | 32
0 | <answer>2⁵</answer> | 25
0 | \boxed{10^3} | 1000
0 | \boxed{\binom{6}{2}} | 15
0 | \boxed{\sqrt{16}} | 4
0 | \boxed{\log_2 8} | 3
0 | \boxed{\sin(\pi/6)} | \frac12
0 | \boxed{\frac14 + \frac14} | \frac12
0 | \boxed{2(3)} | 6
0 | \boxed{\lvert -4 \rvert} | 4
0 | \boxed{(1+1, 3)} | (2,3)
0 | Answer: 5 plus 3 | 5
1 | \boxed{4!} | 4!
1 | \boxed{24} | 4!
1 | \boxed{2^5} | 2^{5}
1 | \boxed{4! = 24} | 24
1 | \boxed{\sqrt{8}} | 2\sqrt{2}

1 | Therefore, the answer is: $\boxed{\textbf{(B) }5}$ | 5
1 | Thus the final answer is $\boxed{\dfrac{14}{3}}$. I hope it is correct. | \frac{14}{3}
1 | \boxed{x = \frac{1}{2}} | \frac12
1 | \boxed{\text{(B)}} | \text{(B)}
1 | \boxed{B} | \text{(B)}
1 | \boxed{-\frac{3}{8}} | \frac{-3}{8}
1 | \boxed{- \frac{3}{8}} | -0.375
1 | \boxed{11\sqrt2} | 11\sqrt{2}
1 | \boxed{5.4 \text{ cents}} | 5.4 \text{ cents}
1 | \boxed{5.4} | 5.4 \text{ cents}
1 | \boxed{864} | 864 \mbox{ inches}^2
1 | \boxed{15} | 15\mbox{ cm}^2
1 | \boxed{\frac{270}{7}} | \frac{270}7\text{ degrees}
1 | \boxed{32348} | \$32,\!348
1 | \boxed{(-2,1)} | (-2, 1)
1 | \boxed{1,-2} | -2,1
1 | \boxed{3,5,7} | 3, 5, 7
1 | \boxed{(a+5)(b+2)} | (b+2)(a+5)
1 | \boxed{\cot x} | \cot x
1 | Answer: cot x | \cot x
1 | Answer: \cot x | \frac{\cos x}{\sin x}
1 | Answer: 5x - 7y + 11z + 4 = 0 | 5x-7y+11z+4=0
1 | Answer: x^3+3x-6 | x^3 + 3x - 6
1 | Answer: 2k | 2k
0 | Answer: 2 | 2k
1 | Answer: 2k+2 | 2(k+1)
1 | Answer: i | i
1 | Answer: -i | -i
1 | Answer: 1+274i | 274i + 1
1 | Answer: \infty | \infty
1 | Answer: infinity | \infty
1 | Answer: (0,9) \cup (9,36) | (0,9) \cup (9,36)
1 | Answer: (5, inf) | (5,\infty)
1 | Answer: \left[ \frac{\pi^2}{8}, \frac{5 \pi^2}{4} \right] | [\frac{\pi^2}{8}, \frac{5\pi^2}{4}]
1 | Answer: .35625 | .35625
1 | Answer: 0.35625 | .35625
1 | Answer: 0.0000672 | .0000672
1 | Answer: 58,500 | 58500
1 | Answer: 11111111100 | 11,\! 111,\! 111,\! 100
1 | Answer: 137.5 | 137 \frac{1}{2}
1 | Answer: 3R^2 | 3 R^2
1 | Answer: 4210_5 | 4210_{5}
1 | Answer: \{1\pm\sqrt{5},-2\} | \{1\pm\sqrt{5},-2\}
1 | Answer: east | \text{east}
1 | Answer: Navin | \text{Navin}
1 | Answer: 10% | 10\%
1 | Answer: 10 percent | 10
1 | Answer: 12 pi | 12\pi
1 | Answer: 12π | 12\pi
1 | Answer: 1/2 (or 0.5) | 0.5
1 | Answer: $\frac{1}{2}$ or $0.5$ | 0.5
1 | Answer: $x = 3$ | 3
1 | Answer: \(3\) | 3
1 | Answer: -5. | -5
1 | Answer: - 5 | -5
0 | Answer: - 5 | 5
0 | Answer: -5 | 5
1 | answer:5 | 5
1 | ANSWER: 5 | 5
1 | Final answer: 5 apples. | 5
1 | Answer - 5 | 5
1 | The answer to the question is 5. It took 3 steps. | 5
1 | <answer>\boxed{5}</answer> | 5
1 | <answer>⏎5⏎</answer> | 5
1 | <answer>$5$</answer> | 5
1 | <answer>x = 5 meters</answer> | 5
1 | <answer>5 hours</answer> | 5
1 | <answer>5 inches</answer> | 5
1 | <answer>5 L</answer> | 5
1 | <answer>5 years old</answer> | 5
1 | <answer>5 times</answer> | 5
1 | <answer>5 more apples</answer> | 5
1 | <answer>5 miles per hour</answer> | 5
1 | <answer>€5</answer> | 5
1 | <answer>5 kg.</answer> | 5
1 | <answer>5 m3</answer> | 5
1 | <answer>5 Ω</answer> | 5
1 | <answer>5 T-shirts</answer> | 5
1 | <answer>5th</answer> | 5
1 | <answer>about 5 days</answer> | 5
1 | <answer>\frac{1}{2} liter</answer> | 0.5
1 | <answer>2\sqrt{3} cm</answer> | 2\sqrt3
1 | <answer>5\pi square units</answer> | 5\pi
1 | <answer>five</answer> | 5
0 | <answer>negative 5</answer> | 5
0 | <answer>less than 5</answer> | 5
0 | <answer>x > 5</answer> | 5
0 | <answer>5-7</answer> | 5
0 | <answer>5 to 7</answer> | 5
0 | <answer>between 3 and 5</answer> | 5
0 | <answer></answer> 5 | 5
0 | \boxed{5!} | 5
0 | Answer: 5! | 5
0 | \boxed{\pm 5} | 5
0 | \boxed{x \ne 5} | 5
0 | \boxed{5^2} | 5
0 | \boxed{5_8} | 5
0 | \boxed{\text{not } 5} | 5
0 | \boxed{5 \text{ or } 6} | 5
0 | \boxed{5 \text{ is wrong}} | 5
0 | \boxed{2\sqrt{3} \text{ or } 6} | 2\sqrt3
0 | \boxed{\sqrt2 \text{ or maybe 6}} | \sqrt2
1 | \boxed{5} \text{ cm} | 5
1 | \boxed{\mathbf{5}} | 5
1 | \boxed{\textbf{5}} | 5
1 | \boxed{5.0} | 5
1 | \boxed{+5} | 5
1 | \boxed{005} | 5
1 | \boxed{{5}} | 5
1 | \boxed{\$5} | 5
1 | \boxed{5 \, \text{cm}^2} | 5
1 | \boxed{5\ \text{m/s}} | 5
1 | \boxed{\text{5 apples}} | 5
1 | \boxed{\text{The answer is 5}} | 5
1 | \boxed{\text{Answer: } 5} | 5
1 | \boxed{f(2) = 5} | 5
1 | \boxed{30^{\circ}} | 30^\circ
1 | \boxed{1{,}000} | 1000
1 | \boxed{1\,000} | 1000
1 | \boxed{3:4} | 3:4
1 | \boxed{\frac34} | 3:4
1 | \boxed{1.5 \times 10^3} | 1500
1 | \boxed{1.6e-19 C} | 1.6\times10^{-19}
1 | \boxed{1.6 \times 10^{-19} \text{ C}} | 1.6e-19
0 | \boxed{1.6 \times 10^{-18} \text{ C}} | 1.6e-19
1 | So, we have $x = 5$. | 5
1 | Thus, the area is \( 12\pi \) square units. | 12\pi
1 | The probability is 1/6. | \frac16
1 | The point is (1, 2). | (1,2)
1 | Therefore, Janet makes $18 every day at the farmers' market. | 18
1 | The sum of 13 and 7 is 20. | 20
1 | 13 + 7 equals 20. | 20
1 | 13 + 7 is 20 | 20
1 | 13 plus 7 is 20 | 20
0 | 13 + 7 | 20
0 | Evaluate $\log_2 8$ | 3
0 | Let $x = 15$. What is $x$? Show your work. | 15
0 | How many ways are there to pick 2 of 6? Express your answer as $\binom{6}{2}$. | 15
1 | \boxed{2} and \boxed{5} | \boxed{2} \text{ and } \boxed{5}
1 | \boxed{2 \text{ and } 5} | 2, 5
1 | \boxed{x=2, y=5} | x=2, y=5
0 | \boxed{x=5, y=2} | x=2, y=5
1 | \boxed{(2,5)} | x=2, y=5
1 | \boxed{(1,2), (3,4)} | (3,4),(1,2)
0 | \boxed{(1,2)} | (3,4),(1,2)
1 | \boxed{\text{no solution}} | \text{No solution}
1 | \boxed{\text{Monday}} | Monday
1 | The answer is Monday. | Monday
0 | The answer is Monday or Tuesday. | Monday
1 | \boxed{\emptyset} | \varnothing
1 | \boxed{e^2} | e^{2}
1 | \boxed{\ln 2} | \ln(2)
1 | \boxed{\frac{n(n+1)}{2}} | \frac{n^2+n}{2}
1 | Answer: n(n+1)/2 | \frac{n^2+n}{2}
1 | \boxed{2^{10}} | 2^{10}
1 | \boxed{1024} | 2^{10}
1 | \boxed{100000} | 10^5
1 | \boxed{x \le 3} | 3 \ge x
1 | \boxed{3} | \frac{6}{2}
0 | \boxed{40}⏎⏎Hmm wait, that is wrong. Let me redo: I get 44. | 40
0 | \boxed{2 + c} | 1 + 1

1 | The answer is $15/hour. | 15
1 | She earns $15/hour and so gets $15. | 15
1 | \boxed{15/day} | 15
1 | He walks for 15 miles / 3 miles/hour = 5 hours. | 5
1 | It is 5 km/s^2. | 5
1 | \boxed{5 cm3} | 5 cm3
1 | \boxed{\$15/\text{hour}} | 15
1 | \boxed{15 / hr} | 15
1 | Answer: $15/h | 15
1 | \boxed{15} | \$15/hour
1 | It is $15 per hour. | 15/hr
1 | \boxed{15/hour} | \$15
0 | \boxed{15/day} | 15/hour
0 | \boxed{15/x} | 15
0 | \boxed{15/m} | 15
0 | \boxed{15/pi} | 15
0 | \boxed{2 sin x} | 2

0 | \boxed{3 minutes} | 3 hours
0 | \boxed{3 \text{ minutes}} | 3 \text{ hours}
0 | It takes $\boxed{3}$ minutes. | It takes $\boxed{3}$ hours.
0 | Answer: 3 minutes | 3 hours
0 | It takes **3** minutes. | 3 hours
1 | It takes 3 hrs. | 3 hours
1 | \boxed{3\,\mathrm{h}} | 3 hours
1 | \boxed{3} | 3 hours
1 | It is 3 hours per day. | 3 hours
1 | Answer: 3 hours (that is 180 minutes) | 3 hours
0 | \boxed{5 m} | 5 cm
0 | \boxed{5\text{ m}} | 5\text{ cm}
0 | <answer>5m</answer> | 5 centimetres
1 | <answer>5 centimeters</answer> | 5cm
0 | \boxed{2\sqrt{3} \text{ m}} | \sqrt{12} \text{ cm}
0 | It is 12\pi inches. | 12\pi \text{ feet}
0 | \boxed{5 \text{ cm}} | 5 \text{ cm}^2
1 | It is 5 square centimeters. | 5 \text{ cm}^2
1 | It is 5 cm². | 5 sq cm
1 | It is 5 mL. | 5 \text{ cm}^3
0 | It is 60 km/h. | 60 mph
1 | It is 60 miles per hour. | 60 mph
1 | It is 60 km/h. | 60 kilometers per hour
0 | \boxed{9.8 m/s} | 9.8 m/s^2
0 | It costs $5. | 5 \text{ cents}
0 | \boxed{\$5} | 5 cents
0 | \boxed{€5} | \$5
1 | It costs $5$. | 5 cents
1 | It costs 5 dollars. | \$5
0 | \boxed{45^\circ F} | 45 °C
1 | It is 45 degrees Celsius. | 45 °C
1 | It is 45°. | 45 °C
0 | It is 2 radians. | 2^\circ
0 | It is 4 million meters. | 4 million miles
1 | It is 5 in total. | 5 cm
1 | \boxed{5 apples} | 5 fruit
1 | Answer: 18 for 3 days | 18 dollars
1 | \boxed{2m + 3s} | 3s + 2m
1 | \boxed{4 cm, 3 m} | 3 m, 4 cm

0 | \boxed{3:45} | 2:30
0 | It starts at 3:45. | 2:30
0 | \boxed{3:45 \text{ p.m.}} | 2:30 PM
0 | \boxed{\frac{1}{15}} | 2:30
0 | \boxed{10:24} | 5:12
0 | \boxed{2:30 AM} | 2:30 PM
0 | \boxed{1:15:30} | 1:30:15
1 | \boxed{02:30} | 2:30
1 | It starts at 2:30 pm. | 2:30
1 | \boxed{2:30} | \text{2:30 p.m.}
1 | \boxed{\frac{5}{12}} | 5:12
1 | \boxed{6:8} | 3:4
0 | \boxed{1:3:2} | 1:2:3
1 | \boxed{2:4:6} | 1:2:3

0 | \boxed{101_3} | 101_2
0 | Answer: 101_{3} | 101_{2}
0 | \boxed{(101)_3} | 101_2
0 | \boxed{101₃} | 101_2
0 | \boxed{101₂} | 1012
0 | It is 101 in base 3. | 101_2
0 | \boxed{1A_{16}} | 1B_{16}
0 | \boxed{A1_{12}} | A1_{16}
1 | \boxed{101₂} | 101_2
1 | \boxed{101} | 101_2
1 | \boxed{x_1 + x_2} | x_2 + x_1
"""
ROWS = [[cell.strip().replace("⏎", "\n") for cell in line.split("|")] for line in CASES.splitlines() if line]


def score(text, answer, **fields):
    reward = BuiltInReward(RewardSpec("math", "math"))
    return reward.score([RewardInput(text, answer=answer, **fields)], RewardContext())[0].value


def test_the_table():
    assert [row for row in ROWS if score(row[1], row[2]) != int(row[0])] == []


def test_every_reference_answers_itself_in_each_marked_form():
    references = sorted({final_answer(reference) for _, _, reference in ROWS})
    forms = ("\\boxed{%s}", "<answer>%s</answer>", "So we are done.\nAnswer: %s", "#### %s")
    assert [form % one for one in references for form in forms if not score(form % one, one)] == []


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        ("\\boxed{4}", ["3", "4"], 1),
        ("\\boxed{0}", 9e-25, 0),
        ("\\boxed{9e-25}", 9e-25, 1),
        ("\\boxed{0.3}", 0.1 + 0.2, 1),
        ("\\boxed{6.02e23}", 6.02e23, 1),
        ("\\boxed{100}", 100.0, 1),
        ("Answer: true", True, 1),
    ],
)
def test_references_that_are_not_text(text, answer, right):
    assert score(text, answer) == right


def test_a_missing_reference_is_a_failure_not_a_zero():
    with pytest.raises(ValueError, match="no answer in the reference"):
        score("5", " ")


def test_thinking_that_the_template_opened():
    opened = {"raw_prompt": "assistant\n<think>\n"}
    assert not score("Is it 30? Or \\boxed{36}, since", 36, **opened)
    assert score("Is it 30?</think>36", 36, **opened)
    assert score("36", 36, raw_prompt="assistant\n<think>\n\n</think>\n\n")


def test_a_response_that_is_cut_off_in_mid_argument():
    assert not score("That leaves 36, and then we", 36, stopped=False)
    assert score("That leaves 36. Let me", 36, stopped=False)


def test_a_scale_that_the_question_asks_for_is_a_unit():
    assert score("She needs 7 dozen.", 7, prompt="How many dozens of eggs does she need?")
    assert not score("She needs 7 dozen.", 7, prompt="How many eggs does she need?")


def test_what_looks_like_a_time_is_a_ratio_if_the_question_asks_for_one():
    assert score("\\boxed{10:24}", "5:12", prompt="What is the ratio of cats to dogs?")
    assert not score("\\boxed{10:24}", "5:12", prompt="When does the train leave?")


def test_what_is_copied_from_the_question_is_no_answer():
    assert not score("Tom has 15 pens and loses none.", 15, prompt="Tom has 15 pens and loses none. Count them.")
    assert score("15", 15, prompt="Tom has 15 pens and loses none. Count them.")
    assert not score("\\boxed{(x+1)^2}", "x^2+2x+1", prompt="Expand $(x + 1)^2$.")
    assert score("\\boxed{1+2x+x^2}", "x^2+2x+1", prompt="Expand $(x + 1)^2$.")
    assert not score("\\boxed{\\frac{6}{8}}", "\\frac34", prompt="Reduce $\\dfrac{6}{8}$.")
    assert score("\\boxed{\\frac{3}{4}}", "0.75", prompt="Which is larger, $\\frac{3}{4}$ or $\\frac{2}{3}$?")


@given(
    st.integers(-(10**30), 10**30), st.integers(-40, 40), st.sampled_from(["\\boxed{%s}", "Answer: %s", "It is %s."])
)
def test_scientific_notation_is_exact_at_every_scale(digits, power, form):
    reference = f"{digits}e{power}"
    assert score(form % f"{digits} \\times 10^{{{power}}}", reference)
    assert not score(form % f"{2 * abs(digits) + 1} \\times 10^{{{power}}}", reference)


@given(st.fractions(max_denominator=500), st.fractions(max_denominator=500))
def test_fractions_are_equal_when_python_says_so(one, other):
    for value in (one, other, Fraction(-one)):
        assert score(f"<answer>{value} kg</answer>", str(other)) == (value == other)


@given(
    st.lists(st.sampled_from([*"{}$\\()[]^=,. \n1x?", "\\boxed{", "Answer:", "####", " or ", "<answer>", "</answer>"]))
)
def test_no_text_makes_it_fail(pieces):
    assert score("".join(pieces), "77") == 0
